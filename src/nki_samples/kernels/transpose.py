"""Transposes a wide tile in chunks of 128 columns, by whichever of three routes has time to spare."""

from dataclasses import dataclass
from enum import Enum

import nki.isa as nisa
import nki.language as nl

from .tiles import TILE, ChunkRun, ceil_div, chunk_runs, psum_tile, round_up, sbuf_tile

_CHUNKS_AT_ONCE = 8
"""One PSUM bank of a 16-bit type. More would save instruction overhead, but leave the matmuls short of banks."""


class Route(Enum):
    VECTOR = 0
    """The Tensor Engine transposes into PSUM, and the Vector Engine copies out."""
    SCALAR = 1
    """The same, but the Scalar Engine copies."""
    DMA = 2
    """From SBUF to SBUF with no compute engine. Not on trn1."""


def chunked_tile(length: int, columns: int, dtype: str) -> nl.NkiTensor:
    """A tile for a [length, columns] matrix, with row 128 * c + p at [p, c]."""
    # A DMA transpose writes only rows that start on a multiple of 32 bytes.
    padded = sbuf_tile((min(length, TILE), ceil_div(length, TILE), round_up(columns, 16)), dtype)
    return padded[:, :, 0:columns]


def copy_on_scalar_engine(dst: nl.NkiTensor, src: nl.NkiTensor) -> None:
    if nisa.get_nc_version() == nisa.nc_version.gen2:
        nisa.activation(dst=dst, op=nl.copy, data=src)
    else:
        nisa.tensor_copy(dst=dst, src=src, engine=nisa.engine.scalar)


@dataclass
class Transposer(nl.NKIObject):
    """Takes its routes in turn, one for every eight chunks. All routes give the same bits."""

    routes: tuple[Route, ...]
    turn: int = 0

    def transpose(self, dst: nl.NkiTensor, src: nl.NkiTensor) -> None:
        """dst[p, c, r] = src[r, 128 * c + p], for a `dst` that is a `chunked_tile` or a slice of one."""
        # On trn1 a transpose is a matmul with the identity, and so writes fp32.
        psum_dtype = nl.float32 if nisa.get_nc_version() == nisa.nc_version.gen2 else src.dtype
        for run in chunk_runs(src.shape[1], most=_CHUNKS_AT_ONCE):
            route = self.routes[self.turn % len(self.routes)]
            self.turn += 1
            target = dst[0 : run.size, run.chunks(), :]
            if route == Route.DMA:
                chunks = src[:, run.elements()].reshape_dim(1, (1, run.count, run.size))
                nisa.dma_transpose(dst=target.expand_dim(1), src=chunks, axes=(3, 1, 2, 0))
            elif route == Route.VECTOR:
                nisa.tensor_copy(dst=target, src=_transposed_in_psum(src, run, psum_dtype), engine=nisa.engine.vector)
            else:
                copy_on_scalar_engine(target, _transposed_in_psum(src, run, psum_dtype))

    def transposed(self, src: nl.NkiTensor) -> nl.NkiTensor:
        """The same into a new tile."""
        dst = chunked_tile(src.shape[1], src.shape[0], src.dtype)
        self.transpose(dst, src)
        return dst


def _transposed_in_psum(src: nl.NkiTensor, run: ChunkRun, dtype: str) -> nl.NkiTensor:
    rows = src.shape[0]
    bank = psum_tile((run.size, run.count, TILE), dtype)  # Full width, so that no chunk lies across two banks.
    for chunk in range(run.count):
        start = (run.first + chunk) * TILE
        nisa.nc_transpose(dst=bank[:, chunk, 0:rows], data=src[:, start : start + run.size], engine=nisa.engine.tensor)
    return bank[:, :, 0:rows]
