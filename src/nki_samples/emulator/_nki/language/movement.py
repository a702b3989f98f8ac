"""Loads and stores."""

from __future__ import annotations

from ..._errors import refusal
from ..._tensor import NkiTensor
from .. import isa
from .basics import is_hbm, ndarray, require_tensors


def _require_hbm(**tensors: NkiTensor) -> None:
    require_tensors(**tensors)
    for name, tensor in tensors.items():
        if not is_hbm(tensor.buffer):
            raise refusal("M5", f"{name} is {tensor._layout}; it must be in HBM. On chip, use nisa.tensor_copy")


def load(src: NkiTensor, dtype: str | None = None) -> NkiTensor:
    """A new tile with the values of `src`. A vector becomes a column."""
    _require_hbm(src=src)
    tile = ndarray(src.shape if src.ndim > 1 else (src.size, 1), dtype or src.dtype)
    isa.dma_copy(tile, src)
    return tile


def store(dst: NkiTensor, value: NkiTensor) -> None:
    _require_hbm(dst=dst)
    isa.dma_copy(dst, value)
