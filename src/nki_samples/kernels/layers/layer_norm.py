"""LayerNorm of each row:  y = (x - mean) rstd weight + bias,  rstd = (mean((x - mean)^2) + eps) ** -0.5.

    for each tile of 128 rows (rows.py)
        for each piece     its mean, then its squared deviations      Vector, then Scalar
        for each piece     centre, scale, shift and store             Scalar, then Vector, then GpSimd

The variance is built from deviations, never from mean(x^2) - mean^2, so a large mean does not cancel. x stays in SBUF
between the passes and the parameters throughout, as far as they fit. The backward pass is in normalisation.py.
"""

import nki
import nki.isa as nisa
import nki.language as nl

from ..tiles import BANK, Span, sbuf_tile
from .arguments import new_result, require_floats, require_row_values
from .engines import spare_engine, staged_in_psum, sum_on_scalar_engine
from .normalisation import Parameter, checked_parameter, norm_gradients, reciprocal_deviation, require_eps
from .rows import Piece, RowPlan, RowReader, plan_rows, store_piece


@nki.jit
def layer_norm_fwd(
    x: nl.NkiTensor,
    weight: nl.NkiTensor | None = None,
    bias: nl.NkiTensor | None = None,
    eps: float = 1e-5,
    tile_width: int | None = None,
) -> tuple[nl.NkiTensor, nl.NkiTensor, nl.NkiTensor]:
    """LayerNorm of each row, in float32 and rounded once.

    Args:
        x: (rows, width) in bfloat16, float16 or float32.
        weight, bias: (width,) in any of the three, or None.
        eps: added to the variance.
        tile_width: the most columns that one instruction takes.

    Returns:
        y, like x, then mean and rstd, each (rows,) in float32.
    """
    require_floats("x", x, 2, "(rows, width)")
    require_eps(eps)
    count, width = x.shape
    y, saved_mean, saved_rstd = new_result(x.shape, x.dtype), new_result((count,)), new_result((count,))
    plan = plan_rows(x.shape, 4 * BANK, tile_width)  # Two pieces take turns in PSUM.
    keeps_x = plan.reserve(x.dtype)
    gain, shift = checked_parameter("weight", weight, width, plan), checked_parameter("bias", bias, width, plan)

    for rows in plan.tiles:
        inputs = plan.reader(x, rows, keeps_x)
        mean, squares = _mean_and_squares(plan, rows, inputs, width)
        rstd, neg_mean = reciprocal_deviation(squares, width, eps), sbuf_tile(mean.shape)
        nisa.tensor_scalar(dst=neg_mean, data=mean, op0=nl.multiply, operand0=-1.0)
        plan.store_row_values(saved_mean, rows, mean)
        plan.store_row_values(saved_rstd, rows, rstd)
        for piece in plan.pieces:
            centred = staged_in_psum(inputs.read(piece), 1.0, neg_mean)
            store_piece(y, rows, piece, _scaled_and_shifted(centred, rstd, gain, shift, rows, piece, y.dtype))
    return y, saved_mean, saved_rstd


@nki.jit
def layer_norm_bwd(
    dy: nl.NkiTensor,
    x: nl.NkiTensor,
    weight: nl.NkiTensor | None,
    mean: nl.NkiTensor,
    rstd: nl.NkiTensor,
    tile_width: int | None = None,
) -> tuple[nl.NkiTensor, nl.NkiTensor, nl.NkiTensor]:
    """The gradients of `layer_norm_fwd`.

    Args:
        dy: (rows, width), the gradient of y.
        x, weight: as in the forward pass.
        mean, rstd: (rows,), from the forward pass.
        tile_width: the most columns that one instruction takes.

    Returns:
        dx, like x, then dweight and dbias, each (width,) in float32 whether or not there was such a parameter.
    """
    require_floats("x", x, 2, "(rows, width)")
    require_row_values("mean", mean, x.shape[0])
    return norm_gradients(dy, x, weight, 0.0, mean, rstd, tile_width)


def _mean_and_squares(plan: RowPlan, rows: Span, inputs: RowReader, width: int) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Each row's mean and its sum of squared deviations, from those of its pieces (Chan, Golub and LeVeque, 1979)."""
    sums, neg_means, squares = plan.partials(rows), plan.partials(rows), plan.partials(rows)
    for piece in plan.pieces:
        tile, at = inputs.read(piece), piece.index
        nisa.tensor_reduce(dst=sums[:, at], op=nl.add, data=tile, axis=(1,))
        nisa.tensor_scalar(dst=neg_means[:, at], data=sums[:, at], op0=nl.multiply, operand0=-1.0 / tile.shape[1])
        sum_on_scalar_engine(squares[:, at], nl.square, tile, neg_means[:, at])
    mean = plan.reduced(sums, nl.add)
    nisa.tensor_scalar(dst=mean, data=mean, op0=nl.multiply, operand0=1.0 / width)

    # A piece adds its size times the square of its mean's distance from the row's. Only the last has another size.
    spread, last = plan.partials(rows), plan.pieces[len(plan.pieces) - 1]
    nisa.activation(dst=spread, op=nl.square, data=neg_means, bias=mean)
    size = plan.pieces[0].columns.size()
    if last.columns.size() < size:
        share = last.columns.size() / size
        nisa.tensor_scalar(dst=spread[:, last.index], data=spread[:, last.index], op0=nl.multiply, operand0=share)
    nisa.scalar_tensor_tensor(dst=squares, data=spread, op0=nl.multiply, operand0=size, op1=nl.add, operand1=squares)
    return mean, plan.reduced(squares, nl.add)


def _scaled_and_shifted(
    centred: nl.NkiTensor,
    rstd: nl.NkiTensor,
    gain: Parameter | None,
    shift: Parameter | None,
    rows: Span,
    piece: Piece,
    dtype: str,
) -> nl.NkiTensor:
    scaled = sbuf_tile(centred.shape, dtype if shift == None else nl.float32)
    if gain == None:
        nisa.tensor_scalar(dst=scaled, data=centred, op0=nl.multiply, operand0=rstd)
    else:
        nisa.scalar_tensor_tensor(
            dst=scaled, data=centred, op0=nl.multiply, operand0=rstd, op1=nl.multiply, operand1=gain.read(rows, piece)
        )
    if shift == None:
        return scaled
    result = sbuf_tile(centred.shape, dtype)
    nisa.tensor_tensor(dst=result, data1=scaled, data2=shift.read(rows, piece), op=nl.add, engine=spare_engine())
    return result
