"""Do the two cores touch the same bytes of shared HBM with no meeting in between, one of them writing?

A `core_barrier` or a `sendrecv` is a meeting. An access with a run-time index is left out: the trace does not
know where it went.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from .._errors import Site, locate, refusal
from .._layout import SHARED_HBM, Layout
from .._storage import Storage, element_view
from .._trace import Trace
from . import Report


class Access(NamedTuple):
    layout: Layout
    writes: bool
    changes: bool
    """It replaced a value by a different one."""
    site: Site


def check_races(traces: list[Trace], report: Report) -> None:
    first, second = (_accesses(trace) for trace in traces)
    for key in (key for key in first if key in second):
        storage = key[1]
        name = storage.name or f"the tensor from {locate(storage.site)}"
        for mine, theirs in ((first[key], second[key]), (second[key], first[key])):
            stores = [access for access in theirs if access.writes]
            if pair := _collision([access for access in mine if not access.writes], stores):
                message = f"this core reads {name} where the other writes it ({locate(pair[1].site)}): a race"
                raise refusal("K2", f"{message}; put a core_barrier between the two", pair[0].site)
            if pair := _collision([access for access in mine if access.changes], stores):
                message = f"both cores write to one part of {name} (the other at {locate(pair[1].site)}): a race"
                raise refusal("K2", f"{message}; give each element one writer, by nl.program_id()", pair[0].site)
        if pair := _collision(*([access for access in side[key] if access.writes] for side in (first, second))):
            message = f"both cores store to one part of {name}, which is safe only while they store the same values"
            report("K2", f"{message}; give each element one writer, by nl.program_id()", pair[0].site)


def _accesses(trace: Trace) -> dict[tuple[int, Storage], list[Access]]:
    """The accesses to each shared tensor that anyone writes, by the number of meetings before them."""
    accesses: dict[tuple[int, Storage], list[Access]] = defaultdict(list)
    meetings = 0
    for position, (op, storages, site) in enumerate(trace.steps):
        if op.rendezvous is not None:
            meetings += 1
            continue
        for operands, writes in ((op.inputs, False), (op.writes, True)):
            for operand in operands:
                if operand.buffer is SHARED_HBM and operand.index is None and storages[operand.slot].written:
                    access = Access(operand.layout, writes, writes and position in trace.overwrites, site)
                    accesses[meetings, storages[operand.slot]].append(access)
    return accesses


def _collision(these: list[Access], those: list[Access]) -> tuple[Access, Access] | None:
    """One access of each list, such that the two share a byte."""
    these, those = _near(these, those), _near(those, these)
    if not these or not those:
        return None
    # Zeroed pages cost nothing until they are touched, so this is as large as the accesses and not as the tensor.
    marks = np.zeros(those[0].layout.extent.row_bytes, np.uint8)

    def marked(access: Access) -> np.ndarray:
        return element_view(marks, 0, access.layout, np.dtype(f"u{access.layout.itemsize}"))

    for access in those:
        marked(access)[...] = 256**access.layout.itemsize - 1
    for access in these:
        if marked(access).any():
            marked(access)[...] = 0
            return access, next(other for other in those if marked(other).min() < 256**other.layout.itemsize - 1)
    return None


def _near(these: list[Access], those: list[Access]) -> list[Access]:
    """The accesses whose span of bytes meets the span of one of `those`."""
    if not these or not those:
        return []
    spans = sorted((access.layout.low_byte, access.layout.end_byte) for access in those)
    lows, reach = np.array([low for low, _ in spans]), np.maximum.accumulate([end for _, end in spans])
    before = np.searchsorted(lows, [access.layout.end_byte for access in these])
    return [
        access
        for access, count in zip(these, before, strict=True)
        if count and reach[count - 1] > access.layout.low_byte
    ]
