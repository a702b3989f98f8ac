"""The instructions for MX formats, which are not emulated. Before trn3 they are refused, as the compiler does."""

from __future__ import annotations

from typing import Any, NoReturn

from ..._errors import not_emulated
from . import checks


def _stop(what: str) -> NoReturn:
    checks.require_generation(4, "G9", what)
    raise not_emulated(f"{what}, an instruction for MX formats,")


def nc_matmul_mx(
    dst: Any,
    stationary: Any,
    moving: Any,
    stationary_scale: Any,
    moving_scale: Any,
    tile_position: tuple[int, int] | None = None,
    tile_size: tuple[int, int] | None = None,
    accumulate: bool | None = None,
    name: str | None = None,
) -> NoReturn:
    _stop("nc_matmul_mx")


def quantize_mx(dst: Any, src: Any, dst_scale: Any, name: str | None = None) -> NoReturn:
    _stop("quantize_mx")
