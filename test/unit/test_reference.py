"""The historic call forms of the attention kernels give what the bare kernels give."""

from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import nki
import nki.language as nl
import numpy as np
import pytest

from nki_samples import baremetal, benchmark, emulator, simulate_kernel
from nki_samples.kernels import attention as kernels
from nki_samples.reference.attention import FlashConfig, flash_attn_bwd, flash_fwd

RNG = np.random.default_rng(0)
Q, K, V, DY = (nl.static_cast(RNG.standard_normal((2, heads, 8, 8)), nl.bfloat16) for heads in (4, 2, 2, 4))


def bare_forward(seed=None, **options):
    return emulator.simulate(kernels.flash_fwd)(Q, K, V, seed, **options)


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == wanted.dtype
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize(
    "call",
    [
        lambda *args: flash_fwd[2, 2](*args),
        lambda *args: flash_fwd(*args),
        lambda *args: simulate_kernel(flash_fwd[2, 2], *args),
        lambda *args: simulate_kernel(baremetal(flash_fwd)[2, 2], *args),
        lambda *args: simulate_kernel(baremetal(flash_fwd[2, 2]), *args),
        lambda *args: simulate_kernel(baremetal(kernels.flash_fwd)[2, 2], *args),
        lambda *args: emulator.simulate(flash_fwd[2, 2])(*args),
        lambda q, k, v, seed: flash_fwd[2, 2](q=q, k=k, v=v, seed=seed),
    ],
)
def test_forward_forms(call):
    assert_same(call(Q, K, V, None), bare_forward())


def test_backward_with_the_forwards_seed():
    o, lse = flash_fwd[2, 2](Q, K, V, np.array([-7]), dropout_p=0.25)
    tensors, options = (Q, K, V.swapaxes(2, 3), o.swapaxes(2, 3), DY, lse), {"use_causal_mask": True, "dropout_p": 0.25}
    expected = emulator.simulate(kernels.flash_attn_bwd)(*tensors, np.array([-7], np.int32), **options)
    assert_same(simulate_kernel(baremetal(flash_attn_bwd)[2, 2], *tensors, np.array([-7]), **options), expected)
    with pytest.raises(ValueError, match=r"\[batch, kv_heads\], here \[2, 2\]"):
        flash_attn_bwd[2, 4](*tensors, None)


@pytest.mark.parametrize("grid", [(2, 4), (1, 2), (1, 1), (2, 2, 8)])
@pytest.mark.parametrize("wrap", [lambda kernel: kernel, baremetal])
def test_the_grid_is_checked_against_k(wrap, grid):
    with pytest.raises(ValueError, match=r"\[batch, kv_heads\], here \[2, 2\]"):
        simulate_kernel(wrap(flash_fwd)[grid], Q, K, V, None)


@pytest.mark.parametrize("seed", [-5, [-5], np.int64(-5), np.array([-5]), np.array(2**40 - 5), np.uint32([2**32 - 5])])
def test_a_seed_of_any_integer_type(seed):
    assert_same(flash_fwd[2, 2](Q, K, V, seed, dropout_p=0.5), bare_forward(np.int32([-5]), dropout_p=0.5))


def test_a_seed_that_is_no_integer_is_refused():
    with pytest.raises(AssertionError, match="must be int32"):
        flash_fwd[2, 2](Q, K, V, np.float32([1.5]), dropout_p=0.5)


@dataclass(frozen=True)
class LegacyConfig:
    seq_tile_size: int = 2048
    attn_core_tile_size: int = 256
    training: bool = True
    should_transpose_v: bool = True
    lse_dtype: str = "bfloat16"


@pytest.mark.parametrize(
    "config",
    [
        LegacyConfig(),
        {"should_transpose_v": True, "lse_dtype": "bfloat16"},
        FlashConfig(np.int64(512), 8, True, True, ml_dtypes.bfloat16),
        FlashConfig(should_transpose_v=np.True_, lse_dtype=np.dtype("bfloat16")),
    ],
)
def test_legacy_configs(config):
    expected = bare_forward(config=FlashConfig(should_transpose_v=True, lse_dtype="bfloat16"))
    assert_same(flash_fwd[2, 2](Q, K, V, None, config=config), expected)


def test_the_core_count_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    timed = benchmark(warmup=5, iters=10, backend="emulator")(flash_fwd)[2, 2]
    with emulator.record() as profiles:
        flash_fwd[2, 2](Q, K, V, None)
        timed(Q, K, V, None)
    assert [profile.lnc for profile in profiles] == [2, 2]
    assert timed.benchmark_result.nc_latency.get_latency_percentile(50) == profiles[0].latency_us


def test_static_cast_is_for_the_host_only():
    assert Q.dtype == ml_dtypes.bfloat16 and nl.static_cast(Q, np.float32).dtype == np.float32
    assert "static_cast" not in dir(nl)
    with pytest.raises(emulator.KernelError, match=r"no nl\.static_cast"):
        nki.jit(lambda x: nl.static_cast(x, nl.float32))(Q)


def test_the_example_of_the_migration_page(capsys):
    page = (Path(__file__).parents[2] / "docs" / "migration.md").read_text()
    names = {}
    exec(page.partition("```python")[2].partition("```")[0], names)
    np.testing.assert_allclose(names["o"], 1, rtol=2**-7)
    assert f"{names['p50_us']:,.1f} us" in capsys.readouterr().out


def test_mixed_precision_in_its_old_position_is_not_taken_for_a_window():
    with pytest.raises(TypeError, match="sliding_window is True"):
        flash_fwd[2, 2](Q, K, V, None, None, None, True, True)
