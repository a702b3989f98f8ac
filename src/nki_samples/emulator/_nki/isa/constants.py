"""The enumerations of `nki.isa`."""

from enum import Enum
from functools import total_ordering

__all__ = ["dge_mode", "dma_engine", "engine", "matmul_perf_mode", "nc_version", "oob_mode", "reduce_cmd"]


class _Constant(Enum):
    __hash__ = object.__hash__  # Enum's own is written in Python, and arguments are hashed at every instruction.


class engine(_Constant):
    unknown = 0
    tensor = 1
    scalar = 2
    gpsimd = 3
    dma = 4
    vector = 5
    sync = 6


class reduce_cmd(_Constant):
    idle = 0
    reset = 1
    reduce = 2
    reset_reduce = 3
    load_reduce = 4


class dge_mode(_Constant):
    unknown = 0
    swdge = 1
    hwdge = 2
    none = 3


class oob_mode(_Constant):
    error = 0
    skip = 1


class matmul_perf_mode(_Constant):
    none = "none"
    double_row = "double_row"


class dma_engine(_Constant):
    dma = 1
    gpsimd_dma = 2


@total_ordering
class nc_version(_Constant):
    gen2 = 2
    gen3 = 3
    gen4 = 4

    def __lt__(self, other: "nc_version") -> bool:
        return self.value < other.value
