"""What a launch has worked out from shapes and constants alone, kept for the next launch on the same cores."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._direct import Direct
    from ._hardware import Chip
    from ._layout import Layout
    from ._op import Op

MOST_KEPT = 5_000
"""Ops and layouts of whole tensors: some tens of megabytes at worst."""


@dataclass
class Definitions:
    """It holds no data. One launch owns it at a time, so threads share nothing."""

    layouts: dict[Any, Layout] = field(default_factory=dict)
    """Of whole tensors. Each remembers its own views."""
    ops: dict[Any, Op] = field(default_factory=dict)
    direct: dict[Op, Direct] = field(default_factory=dict)


_idle: dict[tuple[Chip, int], Definitions] = {}


def take_definitions(chip: Chip, lnc: int) -> Definitions:
    return _idle.pop((chip, lnc), None) or Definitions()


def keep_definitions(chip: Chip, lnc: int, definitions: Definitions) -> None:
    """Only after a launch that reported nothing, since a view reports its hazard when it is first made."""
    if len(definitions.ops) + len(definitions.layouts) <= MOST_KEPT:
        _idle[chip, lnc] = definitions


def forget_definitions() -> None:
    """Make the next launch as slow as a first one."""
    _idle.clear()
