"""Run one instruction, or a few lines of a kernel, on NumPy arrays."""

from typing import NamedTuple

import ml_dtypes
import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest

from nki_samples import emulator

BF16 = ml_dtypes.bfloat16
LOWEST = np.finfo(np.float32).min


class Out(NamedTuple):
    """A tile that the instruction writes, and that comes back as an array. `start` is an array that it holds first."""

    shape: tuple
    dtype: str = "float32"
    buffer: object = nl.sbuf
    start: object = None


class InPsum(NamedTuple):
    array: np.ndarray


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def integers(low, high, *shape, dtype=np.int32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def column(*values, dtype=np.float32):
    return np.array(values, dtype).reshape(-1, 1)


def _in_hbm(tensor):
    if nl.is_hbm(tensor.buffer):
        return tensor
    result = nl.ndarray(tensor.shape, tensor.dtype, nl.shared_hbm)
    nl.store(result, nl.copy(tensor) if nl.is_psum(tensor.buffer) else tensor)
    return result


def on_tensors(body, *arrays, target="trn2", strict=True):
    """`body` on the arrays in HBM. The tensor or tensors that it returns, from any memory, come back as arrays."""

    def kernel(*tensors):
        results = body(*tensors)
        return [_in_hbm(result) for result in results] if isinstance(results, list | tuple) else _in_hbm(results)

    return emulator.simulate(kernel, target=target, lnc=1, strict=strict)(*arrays)


def on_tiles(body, *arrays, **options):
    """The same, with the arrays loaded into SBUF."""
    return on_tensors(lambda *tensors: body(*map(nl.load, tensors)), *arrays, **options)


def _tile(value):
    if isinstance(value, np.ndarray):
        return nl.load(nl.shared_constant(value))
    if isinstance(value, InPsum):
        value = Out(value.array.shape, value.array.dtype.name, nl.psum, value.array)
    if not isinstance(value, Out):
        return value
    tile = nl.ndarray(value.shape, value.dtype, value.buffer)
    if value.start is not None:
        nisa.tensor_copy(tile, _tile(value.start))
    return tile


def issue(instruction, target="trn2", strict=True, **arguments):
    """One instruction, with a tile for each array. Returns what it wrote to the `Out` arguments, in their order."""

    def body():
        tiles = {name: _tile(value) for name, value in arguments.items()}
        instruction(**tiles)
        written = [tiles[name] for name, value in arguments.items() if isinstance(value, Out)]
        return written[0] if len(written) == 1 else written

    return on_tensors(body, target=target, strict=strict)


def refused(rule, words=""):
    """Expects a KernelError for that rule, whose message has those words."""
    return pytest.raises(emulator.KernelError, match=rf"{words}.*\[{rule}\]")


def assert_close(actual, expected, tolerance=2e-6):
    """Within a few fp32 roundings of a float64 value, at the scale of 1 or of that value."""
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=tolerance, atol=tolerance)


def assert_same(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_array_equal(actual.astype(np.float64), np.asarray(expected).astype(np.float64))
