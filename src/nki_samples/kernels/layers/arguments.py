"""Checks on the tensors that the layers take, and the tensors that they return."""

import nki.language as nl

from ..tiles import bytes_of, is_float, require_tensor

_MOST_ELEMENTS = 2147483647


def require_addressable(name: str, shape: tuple[int, ...], dtype: str) -> None:
    """Offsets are 32-bit, and a larger tensor would wrap around in silence. Dividing keeps this check from wrapping."""
    room = _MOST_ELEMENTS // (bytes_of(dtype) // 2)
    for size in shape:
        room = room // size
    assert room > 0, (
        f"{name} has shape {shape} and dtype {dtype}, but a tensor must stay under 2**31 elements and 4 GiB; "
        "split it on the host, as the operators of nki_samples.torch do"
    )


def require_floats(name: str, tensor: nl.NkiTensor, rank: int, layout: str) -> None:
    require_tensor(name, tensor, layout)
    assert len(tensor.shape) == rank, f"{name} has shape {tensor.shape}; it must have the dimensions {layout}"
    assert is_float(tensor.dtype), f"{name} has dtype {tensor.dtype}; it must be bfloat16, float16 or float32"
    require_addressable(name, tensor.shape, tensor.dtype)


def require_shape(name: str, tensor: nl.NkiTensor, shape: tuple[int, ...], layout: str) -> None:
    require_floats(name, tensor, len(shape), layout)
    assert tuple(tensor.shape) == tuple(shape), f"{name} has shape {tensor.shape}; it must be {layout} = {shape}"


def require_row_values(name: str, tensor: nl.NkiTensor, rows: int) -> None:
    """One float32 for each row, such as what a forward pass saved."""
    require_shape(name, tensor, (rows,), "(rows,)")
    assert tensor.dtype == nl.float32, f"{name} has dtype {tensor.dtype}; it must be float32"


def new_result(shape: tuple[int, ...], dtype: str = nl.float32) -> nl.NkiTensor:
    require_addressable("the result", shape, dtype)
    return nl.ndarray(shape, dtype=dtype, buffer=nl.shared_hbm)
