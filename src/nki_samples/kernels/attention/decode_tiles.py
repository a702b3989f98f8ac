"""Small operations on tiles that the stages of `flash_decode` share."""

import nki.isa as nisa
import nki.language as nl

from ..descriptors import hardware_dge
from ..tiles import BANK, TILE, Span, bytes_of, psum_tile, round_up, sbuf_tile
from ..transpose import Route, copy_on_scalar_engine


def stack_in_psum(stack: nl.NkiTensor) -> nl.NkiTensor:
    """Transpose each matrix of [rows, count, columns], to [columns, count, rows] in one bank of PSUM."""
    rows, count, columns = stack.shape
    bank = psum_tile((columns, count, round_up(rows, 2)), _transpose_dtype(stack))  # Each must start on 4 bytes.
    for at in range(count):
        nisa.nc_transpose(dst=bank[:, at, 0:rows], data=stack[:, at, :], engine=nisa.engine.tensor)
    return bank[:, :, 0:rows]


def transposed_stack(stack: nl.NkiTensor, routes: tuple[Route, ...] = (Route.VECTOR,)) -> nl.NkiTensor:
    """The same for any count, into SBUF. The engines of `routes`, Vector or Scalar, take turns to empty the banks."""
    rows, count, columns = stack.shape
    result = sbuf_tile((columns, count, rows), stack.dtype)
    banks = Span(0, count).split(BANK * 4 // bytes_of(_transpose_dtype(stack)) // TILE)
    for turn in range(len(banks)):
        some = banks[turn].whole()
        if routes[turn % len(routes)] == Route.VECTOR:
            nisa.tensor_copy(dst=result[:, some, :], src=stack_in_psum(stack[:, some, :]), engine=nisa.engine.vector)
        else:
            copy_on_scalar_engine(result[:, some, :], stack_in_psum(stack[:, some, :]))
    return result


def _transpose_dtype(stack: nl.NkiTensor) -> str:
    """On trn1 a transpose is a matmul with the identity, and so writes fp32."""
    return nl.float32 if nisa.get_nc_version() == nisa.nc_version.gen2 else stack.dtype


def load_runs(tile: nl.NkiTensor, stored: nl.NkiTensor) -> None:
    """tile[p, h, c, :] = stored[h, run * p + c, :], and zero past the end of `stored`."""
    run = tile.shape[2]
    full, rest = divmod(stored.shape[1], run)
    if rest > 0:  # It ends within the last partition. Only a DMA can address that one alone.
        tail = stored[:, nl.ds(full * run, rest), :]
        nisa.memset(dst=tile[:, :, rest:run, :], value=0)
        nisa.dma_copy(dst=tile[full : full + 1, :, 0:rest, :], src=tail.expand_dim(0))
    if full > 0:
        by_partition = stored[:, 0 : full * run, :].reshape_dim(1, (full, run)).permute((1, 0, 2, 3))
        mode = hardware_dge() if tile.dtype == stored.dtype else nisa.dge_mode.unknown
        nisa.dma_copy(dst=tile[0:full, :, :, :], src=by_partition, dge_mode=mode)


def divided_partitions(first: int, divisor: int, dtype: str = nl.float32) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """divmod(first + p, divisor) on each partition p, as two columns."""
    number, rounded = sbuf_tile((TILE, 1)), sbuf_tile((TILE, 1), nl.int32)
    quotient, remainder = sbuf_tile((TILE, 1), dtype), sbuf_tile((TILE, 1), dtype)
    nisa.iota(dst=number, pattern=[[0, 1]], offset=first, channel_multiplier=1)
    # No engine divides. A cast to int rounds to the nearest, so each multiple's range is centred on it first.
    nisa.tensor_scalar(
        dst=rounded, data=number, op0=nl.subtract, operand0=(divisor - 1) / 2, op1=nl.multiply, operand1=1.0 / divisor
    )
    nisa.tensor_copy(dst=quotient, src=rounded)
    nisa.tensor_scalar(
        dst=remainder, data=quotient, op0=nl.multiply, operand0=-float(divisor), op1=nl.add, operand1=number
    )
    return quotient, remainder
