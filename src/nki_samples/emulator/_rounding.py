"""Conversions between stored dtypes and the fp32 in which the engines compute."""

from __future__ import annotations

import numpy as np

from ._dtypes import STORED_AS

_BFLOAT16, _FLOAT32 = STORED_AS["bfloat16"], STORED_AS["float32"]
TFLOAT32_DROPPED_BITS = 13


def widen(values: np.ndarray) -> np.ndarray:
    if values.dtype == _BFLOAT16:  # Twice as fast as ml_dtypes' cast.
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


def narrow(values: np.ndarray, dtype: str) -> np.ndarray:
    """`values` in a form that assignment to an array of `dtype` stores as the chip would.

    Floats round to nearest even, and saturate if the destination is an integer. An integer result comes from a bit
    operation or from integer arithmetic, and wraps.
    """
    target = STORED_AS[dtype]
    if dtype == "tfloat32":
        return _round_mantissa(widen(values), TFLOAT32_DROPPED_BITS)
    if values.dtype == target or target.kind == "b":
        return values
    if target.kind not in "iu":
        return values if values.dtype == _FLOAT32 else widen(values)
    if values.dtype.kind in "iub":
        return values.astype(target)
    limits = np.iinfo(target)
    return np.clip(np.rint(np.nan_to_num(values.astype(np.float64))), limits.min, limits.max).astype(target)


def _round_mantissa(values: np.ndarray, dropped: int) -> np.ndarray:
    words = values.view(np.uint32)
    rounded = (words + ((1 << (dropped - 1)) - 1) + ((words >> dropped) & 1)) >> dropped << dropped
    return np.where(np.isnan(values), values, rounded.view(np.float32))
