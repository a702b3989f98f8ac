"""A set of on-chip bytes, cheap enough to update at every instruction."""

from __future__ import annotations

import numpy as np

from ._hardware import PARTITIONS
from ._layout import Layout


class Coverage:
    """Bands of partitions, each with one bit mask of bytes. A tile is nearly always one or two bands."""

    __slots__ = ("bands",)

    def __init__(self) -> None:
        self.bands = [(0, PARTITIONS, 0)]

    def add(self, layout: Layout) -> None:
        if len(self.bands) == 1 and layout.partitions == PARTITIONS:
            self.bands = [(0, PARTITIONS, self.bands[0][2] | layout.byte_mask)]
            return
        self._update(layout, layout.byte_mask, -1)

    def remove(self, layout: Layout) -> None:
        self._update(layout, 0, ~layout.byte_mask)

    def _update(self, layout: Layout, set_bits: int, kept_bits: int) -> None:
        first, end = layout.first_partition, layout.end_partition
        bands = []
        for start, stop, mask in self.bands:
            if stop <= first or end <= start:
                bands.append((start, stop, mask))
                continue
            if start < first:
                bands.append((start, first, mask))
            bands.append((max(start, first), min(stop, end), mask | set_bits if set_bits else mask & kept_bits))
            if end < stop:
                bands.append((end, stop, mask))
        self.bands = bands

    def covers(self, layout: Layout) -> bool:
        first, end, wanted = layout.first_partition, layout.end_partition, layout.byte_mask
        for start, stop, mask in self.bands:  # noqa: SIM110 (a generator would double the cost of this hot loop)
            if start < end and first < stop and mask & wanted != wanted:
                return False
        return True

    def meets(self, layout: Layout) -> bool:
        first, end, wanted = layout.first_partition, layout.end_partition, layout.byte_mask
        return any(start < end and first < stop and mask & wanted for start, stop, mask in self.bands)

    def to_bytes(self, rows: int, row_bytes: int) -> np.ndarray:
        """[rows, row_bytes] of 1 for a covered byte and 0 for another."""
        covered = np.zeros((rows, row_bytes), np.uint8)
        for start, stop, mask in self.bands:
            if mask:
                packed = np.frombuffer(mask.to_bytes(-(-row_bytes // 8), "little"), np.uint8)
                covered[start:stop] = np.unpackbits(packed, count=row_bytes, bitorder="little")
        return covered
