from dataclasses import dataclass, field
from enum import Enum

import nki.language as nl
from nki.isa import dma_copy, engine, tensor_scalar
from nki.language import NKIObject, sbuf

BYTES = {nl.float32: 4, nl.bfloat16: 2}


class Step(Enum):
    ADD = nl.add.__name__
    MULTIPLY = nl.multiply.__name__

    def operator(self):
        return nl.add if self is Step.ADD else nl.multiply


@dataclass(frozen=True)
class Base(NKIObject):
    operand: float = 2.0

    def apply(self, tile, op):
        tensor_scalar(dst=tile, data=tile, op0=op, operand0=self.operand, engine=self.engine)


@dataclass(frozen=True)
class Config(Base):
    step: Step = Step.MULTIPLY
    dtype: object = nl.float32
    engine: object = engine.vector
    buffers: tuple = field(default_factory=lambda: (nl.shared_hbm,))

    def apply(self, tile):
        super().apply(tile, self.step.operator())

    @property
    def width(self):
        return BYTES[self.dtype]

    @staticmethod
    def load(x, buffer=sbuf):
        tile = nl.ndarray(x.shape, dtype=x.dtype, buffer=buffer)
        dma_copy(dst=tile, src=x)
        return tile


def store(tile, config):
    out = nl.ndarray(tile.shape, dtype=config.dtype, buffer=config.buffers[0])
    if nl.program_id(0) == 0:
        dma_copy(dst=out, src=tile)
    return out
