from dataclasses import dataclass
from enum import Enum

from ._device import lazy_names


@dataclass(frozen=True)
class _DType:
    name: str

    def __str__(self):
        return self.name


class NKIObject:
    pass


class NkiTensor:
    pass


class tile_size:
    pmax = gemm_stationary_fmax = 128
    psum_fmax = gemm_moving_fmax = 512


MemoryRegion = Enum("MemoryRegion", "private_hbm psum sbuf shared_hbm")

_DTYPES = ("bfloat16", "float16", "float32", "float8_e4m3", "int8", "int16", "int32", "uint8", "uint16", "uint32")
globals().update({name: _DType(name) for name in _DTYPES} | dict(MemoryRegion.__members__))

__getattr__ = lazy_names(globals())
