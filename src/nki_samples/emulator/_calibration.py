"""What real chips add to the documented cost formulas. Each constant has a source or is fitted to measurements."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Calibration:
    launch_ns: float = 13_000
    """Start-up and tear-down. Estimated: the shortest kernels measured on trn2 take 15 to 17 us."""
    instruction_cycles: float = 60
    """Starting an access to SBUF or PSUM on the Vector or Scalar Engine (the trn1 architecture guide)."""
    dependent_cycles: float = 100
    """Before an engine's result can be read (the same guide, on back-to-back dependent instructions)."""
    dma_start_ns: float = 1300
    """From the signal of another engine to the start of a transfer (the DMA bandwidth guide)."""
    dma_transfer_ns: float = 600
    """The least time for one transfer in a stream (the DGE reference)."""


CALIBRATED = Calibration()
