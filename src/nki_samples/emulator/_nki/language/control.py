"""The order in which instructions run."""

from __future__ import annotations

from ..._context import current_core


class no_reorder:
    """A block whose instructions the compiler keeps in the order written."""

    def __enter__(self) -> None:
        self._start = len(current_core().trace.steps)

    def __exit__(self, *_: object) -> None:
        trace = current_core().trace
        trace.in_order.append(range(self._start, len(trace.steps)))
