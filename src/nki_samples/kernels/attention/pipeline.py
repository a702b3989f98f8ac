"""A software pipeline of three stages, so that the Tensor, Vector and Scalar Engines all have work at once.

A step is one group against one section. Each of its stages waits on another engine, so three steps are in flight,
one in each stage, and they take turns in slots of a quarter of a stage. PSUM is too small for longer turns.
"""

from dataclasses import dataclass

import nki.language as nl

from .plan import GROUP_TILES


@dataclass
class Pipeline(nl.NKIObject):
    """Its steps have the methods `multiply(slot)`, `weigh(slot)` and `accumulate(slot)`, which run in that order."""

    weighing: nl.NKIObject | None = None
    accumulating: nl.NKIObject | None = None

    def push(self, step: nl.NKIObject | None) -> None:
        """Start a step, and move the two before it on by a stage."""
        for slot in range(GROUP_TILES):
            if step != None:
                step.multiply(slot)
            if self.weighing != None:
                self.weighing.weigh(slot)
            if self.accumulating != None:
                self.accumulating.accumulate(slot)
        self.accumulating = self.weighing
        self.weighing = step

    def drain(self) -> None:
        self.push(None)
        self.push(None)
