"""The historic runners on a user's own kernel, with no device. test/with_sdk/device_path.py has the rest."""

import ml_dtypes
import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest

from nki_samples import baremetal, benchmark, emulator, simulate_kernel

X = np.random.default_rng(0).standard_normal((2, 3, 8)).astype(np.float32)
model = benchmark(backend="emulator")


@nki.jit
def scale(x, factor=2.0, dtype=None, kernel=None):
    tile = nl.ndarray(x.shape, dtype=dtype or x.dtype, buffer=nl.sbuf)
    out = nl.ndarray(x.shape, dtype=tile.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=tile, src=x)
    nisa.tensor_scalar(dst=tile, data=tile, op0=nl.multiply, operand0=factor)
    if nl.program_id(0) == 0:
        nisa.dma_copy(dst=out, src=tile)
    return out


@pytest.mark.parametrize(
    "form",
    [
        scale,
        scale.func,
        scale[2],
        baremetal(scale),
        baremetal()(scale)[2],
        baremetal(scale)[2, 3],
        baremetal(scale)[[np.int64(2), 3]],
        baremetal(scale)[1, 1],
        benchmark(warmup=5, iters=10)(scale)[2, 3],
    ],
)
def test_simulate_kernel_takes_every_form(form):
    np.testing.assert_array_equal(simulate_kernel(form, X, factor=4.0, kernel=0), 4 * X)


def test_brackets_and_options_reach_the_emulator():
    with emulator.record() as profiles:
        simulate_kernel(baremetal(scale)[2], X)
        simulate_kernel(baremetal(scale, target="trn1")[2, 3], X)
    assert [(profile.target, profile.lnc) for profile in profiles] == [("trn2", 2), ("trn1", 1)]


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("float16"), ml_dtypes.bfloat16])
def test_numpy_dtypes_become_nki_dtypes(dtype):
    assert simulate_kernel(scale, X, np.float32(2), dtype).dtype == dtype


@pytest.mark.parametrize(
    ("brackets", "error", "message"),
    [
        ((2, 4), ValueError, r"the grid is \[2, 4\], but no tensor"),
        (4, ValueError, "core count"),
        ((2, 0), ValueError, "1 or more"),
        ((2, object()), TypeError, "nl.nc"),
    ],
)
def test_a_wrong_grid_is_refused(brackets, error, message):
    with pytest.raises(error, match=message):
        simulate_kernel(baremetal(scale)[brackets], X)


def test_the_modelled_time_is_the_profiles(capsys):
    timed = model(scale)
    on_grid = timed[2, 3]
    assert on_grid(X) is None
    latency_us = emulator.profile(scale)(X).latency_us
    for holder in (timed, on_grid):
        assert holder.benchmark_result.nc_latency.get_latency_percentile(50) == latency_us
    assert capsys.readouterr().out == f"scale on trn2, lnc=1: {latency_us:,.1f} us modelled, outputs unchecked\n"
    with pytest.raises(ValueError, match="from 0 to 100"):
        timed.benchmark_result.nc_latency.get_latency_percentile(101)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_reference_passes_a_right_result_and_stops_a_wrong_one(dtype, capsys):
    x = X.astype(dtype)
    timed = benchmark(scale, backend="emulator", reference=lambda x, factor: 1.7 * x.astype(np.float64))
    assert timed(x, 1.7).dtype == dtype and timed.benchmark_result.checked
    assert "outputs checked" in capsys.readouterr().out
    for wrong in (0.0, 1.8, float("nan")):
        with pytest.raises((AssertionError, emulator.KernelError), match=r"not timed|nan"):
            timed(x, wrong)
        assert not hasattr(timed, "benchmark_result") and capsys.readouterr().out == ""


def test_atol_sets_the_error_allowed():
    benchmark(scale, backend="emulator", reference=2 * X + 0.01, atol=0.011)(X)
    for atol in (None, 0.009):
        with pytest.raises(AssertionError, match="not timed"):
            benchmark(scale, backend="emulator", reference=2 * X + 0.01, atol=atol)(X)


@pytest.mark.parametrize(("reference", "message"), [((X, X), "has 1 outputs"), (X[0], "the shape is")])
def test_a_reference_of_another_form_does_not_pass(reference, message):
    with pytest.raises(AssertionError, match=message):
        benchmark(scale, backend="emulator", reference=reference)(X)


@pytest.mark.parametrize("options", [{"iters": 0}, {"warmup": -1}, {"backend": "gpu"}, {"atol": 1.0}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        benchmark(**options)


def test_the_model_says_that_it_saves_no_file(tmp_path):
    with pytest.warns(UserWarning, match="file.neff is not written"):
        benchmark(scale, backend="emulator", save_neff_name=str(tmp_path / "file.neff"))(X)
