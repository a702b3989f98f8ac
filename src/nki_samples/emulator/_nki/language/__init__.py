"""`nki.language`."""

from typing import Any

from ..._dtypes import MX_TYPES, STORED_AS
from ..._errors import not_emulated
from ..._layout import MemoryRegion
from ..._tensor import NkiTensor
from ..operators import OPERATORS, Operator
from .basics import ds, is_hbm, is_on_chip, is_psum, is_sbuf, ndarray, num_programs, program_id, program_ndim
from .control import no_reorder
from .creation import empty_like, full, ones, shared_constant, shared_identity_matrix, zeros, zeros_like
from .movement import load, store
from .objects import NKIObject, tile_size

__all__ = [
    "MemoryRegion",
    "NKIObject",
    "NkiTensor",
    "ds",
    "empty_like",
    "full",
    "is_hbm",
    "is_on_chip",
    "is_psum",
    "is_sbuf",
    "load",
    "ndarray",
    "no_reorder",
    "num_programs",
    "ones",
    "program_id",
    "program_ndim",
    "shared_constant",
    "shared_identity_matrix",
    "store",
    "tile_size",
    "zeros",
    "zeros_like",
]  # fmt: skip

# Names that come from tables. Several would hide a builtin if they were defined in this module.
TABLED: dict[str, Any] = {
    **{name: name for name in (*STORED_AS, *MX_TYPES)},
    **MemoryRegion.__members__,
    **OPERATORS,
    "DType": str,
    "bool_": "bool",
    "hbm": MemoryRegion.private_hbm,
    **dict.fromkeys(("range", "affine_range", "sequential_range", "static_range"), range),
}


def apply_operator(operator: Operator, *args: Any, **kwargs: Any) -> NkiTensor:
    raise not_emulated(f"calling {operator}")


def assign(target: NkiTensor, value: Any) -> None:
    raise not_emulated("assignment to a tensor")
