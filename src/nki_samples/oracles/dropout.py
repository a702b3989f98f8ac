"""The dropout mask of the attention kernels, as integer arithmetic. It is the same on every chip, bit for bit."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

_ROUNDS = ((2531, 40503), (3253, 91771), (1847, 12979), (3709, 70141), (2203, 33577), (2917, 104729))


def _permute(word: ArrayLike) -> np.ndarray:
    """A Feistel network on 24 bits."""
    high, low = np.divmod(np.asarray(word, np.int64), 4096)
    for multiplier, addend in _ROUNDS:
        high, low = low, high ^ ((low * multiplier + addend) >> 6) % 4096
    return high * 4096 + low


def _words(seed: int, stream: int, salt: ArrayLike, positions: ArrayLike) -> np.ndarray:
    key = np.asarray(stream * 4096)
    for shift in (0, 12, 24):
        key = _permute(key ^ (seed % 2**32 >> shift) % 4096)
    return _permute(np.asarray(positions) ^ np.asarray(salt) ^ key).astype(np.int32)


def dropout_keep(seed: int, rate: float, batch: int, head: int, rows: ArrayLike, columns: ArrayLike) -> np.ndarray:
    """[rows, columns] of True where one query head keeps a weight. The rate is rounded to a multiple of 2^-16."""
    first, second = (
        _words(int(seed), stream, _permute(_permute(_permute(stream) ^ batch) ^ head), rows)[:, None]
        for stream in (1, 2)
    )
    column = _words(int(seed), 0, 0, columns)
    y = (((column ^ first) & 0xFFFF) * 181 + (first >> 8)) ^ column
    x = (((y >> 8) ^ (second >> 8)) * 211) ^ y
    noise = (((x >> 3) & 0xFFFF) * 157 + (first >> 8)) & 0xFFFF
    return noise >= int(rate * 2**16 + 0.5)
