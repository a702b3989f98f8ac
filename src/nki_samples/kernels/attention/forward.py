"""Flash attention, forward:  o = dropout(softmax(S)) V  and  lse = log(sum(exp(S))),  S = cap(scale Q K^T) + bias.

    for each section of keys (plan.py)                 K and V are loaded once for all query heads that share them
        for each group of 512 queries that sees it     one step, in three pipelined stages (pipeline.py):
            multiply     S = Q K^T and its row maxima              Tensor, then Vector
            weigh        P = exp(S - max), its row sums, and P^T   Scalar, then Tensor or DMA
            accumulate   O = O * shrink + P V                      Tensor, then Vector

Scores have queries on the partitions, so a row's maximum is the bias of its exp. SBUF holds one section, the scores
of the steps in flight, and q, the statistics and the unnormalised output of each unfinished group of a block.
"""

from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..tiles import BANK, TILE, Span, bytes_of, ceil_div, chunk_runs, sbuf_tile
from ..transpose import Route, Transposer, chunked_tile
from .config import FlashConfig, checked_config, stored_lse_dtype
from .dropout import checked_dropout
from .logits import checked_logits
from .mask import HIDDEN_SCORE, LOWEST_SCORE, checked_band, checked_tags
from .pipeline import Pipeline
from .plan import GROUP_TILES, Footprint, Visit, make_plan
from .problem import (
    Keys,
    Problem,
    QueryTile,
    checked_sinks,
    dot_products,
    load_features,
)
from .running_output import RunningOutput, start_output
from .sizes import checked_sizes
from .weighted_sum import WeightedSum, start_weighted_sum

SCORE_PIECE = 2 * BANK
"""Keys whose scores leave PSUM in one instruction. Two banks halve the overhead and still let two pieces rotate."""


@nki.jit
def flash_fwd(
    q: nl.NkiTensor,
    k: nl.NkiTensor,
    v: nl.NkiTensor,
    seed: nl.NkiTensor | None,
    logit_bias: nl.NkiTensor | None = None,
    softmax_scale: float | None = None,
    use_causal_mask: bool = True,
    sliding_window: int = -1,
    mixed_precision: bool = True,
    dropout_p: float = 0.0,
    config: FlashConfig | None = None,
    sinks: nl.NkiTensor | None = None,
    softcap: float | None = None,
    window: tuple[int, int] | None = None,
    q_offset: int = 0,
    key_mask: nl.NkiTensor | None = None,
    segment_ids: nl.NkiTensor | None = None,
    q_segment_ids: nl.NkiTensor | None = None,
    max_segment_length: int | None = None,
) -> nl.NkiTensor | tuple[nl.NkiTensor, nl.NkiTensor]:
    """Attention of any length, on one core or as `flash_fwd[2](...)` on two.

    Query i stands at position i + q_offset, and sees the keys that every given mask allows.

    Args:
        q: (B, H, D, Sq) in bfloat16, float16 or float32, with D up to 256.
        k: (B, Hkv, D, Sk). Query head h reads KV head h // (H / Hkv).
        v: (B, Hkv, Sk, Dv), or (B, Hkv, Dv, Sk) with `config.should_transpose_v`; Dv up to 256.
        seed: (1,) int32 for dropout; may be None without it.
        logit_bias: (B or 1, H or 1, Sq or 1, Sk), added after the scale and the softcap. -1e30 or less hides a key.
        softmax_scale: of any sign; 1 / sqrt(D) by default.
        use_causal_mask: hide the keys after a query's position.
        sliding_window: see only the last so many keys up to a query's position, or -1. Implies the causal mask.
        mixed_precision: round float32 operands of the matmuls to bfloat16. Scores and sums are always float32.
        dropout_p: the share of weights to drop, below 1.
        config: tile sizes and layouts.
        sinks: (B, H), a score that joins every row's softmax and has no value.
        softcap: c in cap(x) = c * tanh(x / c).
        window: (left, right), how many keys a query sees on each side of its position; -1 is no limit.
        q_offset: Sk - Sq aligns the last query with the last key.
        key_mask: (B, Sk) of 1 for a key and 0 for padding.
        segment_ids: (B, Sk) int32. A query sees only keys with its own id, which is the id at its position.
        q_segment_ids: (B, Sq) int32, the queries' ids if they are not that.
        max_segment_length: keys this far from a query or further are hidden, and their tiles skipped.

    Returns:
        o, (B, H, Sq, Dv) in the dtype of q, and unless `config.training` is off, lse, (B, H, 128, ceil(Sq / 128)) with
        row 128 * t + p at [p, t] and zeros past Sq. A row that sees no key has o = 0 and, without sinks, lse = -inf.
    """
    config = checked_config(config)
    sizes = checked_sizes(q, k, v, config.should_transpose_v)
    problem = Problem(
        sizes=sizes,
        dtype=nl.bfloat16 if q.dtype == nl.float32 and mixed_precision else q.dtype,
        band=checked_band(sizes, use_causal_mask, sliding_window, window, max_segment_length, q_offset),
        tags=checked_tags(sizes, key_mask, segment_ids, q_segment_ids, q_offset),
        logits=checked_logits(sizes, softmax_scale, softcap, logit_bias, "logit_bias"),
        dropout=checked_dropout(dropout_p, seed, "seed"),
        sinks=checked_sinks(sizes, sinks),
    )
    o = nl.ndarray((sizes.batch, sizes.heads, sizes.q_len, sizes.value_size), dtype=q.dtype, buffer=nl.shared_hbm)
    lse = None
    if config.training:
        lse = nl.ndarray(sizes.lse_shape(), dtype=stored_lse_dtype(config), buffer=nl.shared_hbm)

    plan = make_plan(sizes, problem.band, config, _forward_footprint(problem))
    pipeline, transposer = Pipeline(), Transposer(_forward_routes(config))
    unfinished: list[RunningOutput | None] = [None] * plan.group_count
    for visit in plan.visits:
        if len(visit.groups) == 0:
            continue
        keys = problem.load_keys(k, visit)
        values = _load_values(v, visit, problem.dtype, transposer if config.should_transpose_v else None)
        for group in visit.groups:
            output = unfinished[group.number]
            if output == None:
                output = start_output(problem, problem.load_queries(q, group), o, lse)
            unfinished[group.number] = output if visit.keys.end < group.keys.end else None
            pipeline.push(ForwardStep(problem, transposer, output, keys, values, problem.tiles(group, visit.keys), []))
    pipeline.drain()
    return o if lse == None else (o, lse)


@dataclass
class ForwardStep(nl.NKIObject):
    """One group against one section. Slot n of the first two stages is the group's n-th tile that sees anything."""

    problem: Problem
    transposer: Transposer
    output: RunningOutput
    keys: Keys
    values: list[nl.NkiTensor]
    tiles: list[QueryTile]
    scores: list[nl.NkiTensor]
    peaks: nl.NkiTensor = None
    neg_max: nl.NkiTensor = None
    shrink: nl.NkiTensor = None
    sums: nl.NkiTensor = None
    weighted: WeightedSum | None = None

    def multiply(self, slot: int) -> None:
        """S = Q K^T, and the new row maxima."""
        if slot == 0:
            # A column for each piece, for two edges of up to two pieces each, and one that stays at the floor.
            self.peaks = sbuf_tile((TILE, self.output.tile_count(), ceil_div(self.keys.span.size(), SCORE_PIECE) + 3))
            nisa.memset(dst=self.peaks, value=LOWEST_SCORE, engine=nisa.engine.gpsimd)
        if slot < len(self.tiles):
            self.scores.append(self._score(self.tiles[slot]))
        if slot == GROUP_TILES - 1:
            self.shrink = self.output.softmax.raise_max(self.peaks)
            self.neg_max = self.output.softmax.neg_max

    def _score(self, tile: QueryTile) -> nl.NkiTensor:
        problem, queries, group = self.problem, self.output.queries, self.output.queries.group
        scores = sbuf_tile((tile.rows.size(), tile.keys.size()))
        peaks, part = self.peaks[0 : tile.rows.size(), tile.index, :], 0
        for piece in tile.keys.split(SCORE_PIECE):
            products = dot_products(queries.q, self.keys.k, tile, piece, self.keys.span)
            rest, clear = [piece], problem.band.clear(tile.rows, piece)
            if clear.size() > 0 and problem.logits.only_scales() and not problem.tags.given():
                # With nothing to add or hide, one pass scales the products, frees PSUM and finds the maximum.
                nisa.tensor_scalar_reduce(
                    dst=scores[:, clear.within(tile.keys)], data=products[:, clear.within(piece)],
                    op0=nl.multiply, operand0=problem.logits.scale, reduce_op=nl.maximum, reduce_res=peaks[:, part],
                )  # fmt: skip
                rest, part = problem.band.edges(tile.rows, piece), part + 1
            for span in rest:
                some = scores[:, span.within(tile.keys)]
                problem.logits.compute(some, products[:, span.within(piece)], group.batch, group.head, tile.rows, span)
                problem.hide(some, queries, self.keys, tile, span, HIDDEN_SCORE)
                nisa.tensor_reduce(dst=peaks[:, part], op=nl.maximum, data=some, axis=(1,))
                part += 1
        return scores

    def weigh(self, slot: int) -> None:
        """P = exp(S - max) with its row sums, then dropout and the transpose."""
        if slot == 0:
            self.sums = sbuf_tile(self.neg_max.shape)
            nisa.memset(dst=self.sums, value=0.0, engine=nisa.engine.gpsimd)
            if len(self.tiles) > 0:
                self.weighted = start_weighted_sum(self.tiles, self.problem.dtype)
        if slot < len(self.tiles) and self.weighted != None:
            tile, dropout = self.tiles[slot], self.problem.dropout
            rows = slice(0, tile.rows.size())
            weights = sbuf_tile(self.scores[slot].shape, self.problem.dtype)
            nisa.activation(
                dst=weights, op=nl.exp, data=self.scores[slot], bias=self.neg_max[rows, tile.index],
                reduce_op=nl.add, reduce_res=self.sums[rows, tile.index], reduce_cmd=nisa.reduce_cmd.reset_reduce,
            )  # fmt: skip
            if dropout != None:
                dropout.apply(weights, weights, self.problem.noise(self.output.queries, self.keys, tile, tile.keys))
            self.weighted.take_weights(tile, weights, self.transposer)
        if slot == GROUP_TILES - 1:
            self.output.softmax.add(self.sums, self.shrink)

    def accumulate(self, slot: int) -> None:
        """O = O * shrink + P V, and after the group's last section, the results."""
        if self.weighted != None:
            self.weighted.add_quarter(slot, self.values, self.keys.span)
        if slot == GROUP_TILES - 1:
            is_last = self.keys.span.end == self.output.queries.group.keys.end
            if self.weighted != None:
                self.output.add(self.weighted, self.shrink, is_last)
            if is_last:
                self.output.store()


def _load_values(v: nl.NkiTensor, visit: Visit, dtype: str, transposer: Transposer | None) -> list[nl.NkiTensor]:
    """A `chunked_tile` for every 128 features. With a transposer, v has its features first."""
    matrix, values = v[visit.batch, visit.kv_head], []
    if transposer != None:
        for tile in load_features(matrix, visit.keys, dtype):
            values.append(transposer.transposed(tile))
        return values
    for features in Span(0, matrix.shape[1]).split(TILE):
        tile = chunked_tile(visit.keys.size(), features.size(), dtype)
        for run in chunk_runs(visit.keys.size()):
            chunks = matrix[run.elements(visit.keys.start), features.whole()].reshape_dim(0, (run.count, run.size))
            nisa.dma_copy(dst=tile[0 : run.size, run.chunks(), :], src=chunks.permute((1, 0, 2)))
        values.append(tile)
    return values


def _forward_routes(config: FlashConfig) -> tuple[Route, ...]:
    """Vector is busy with the maxima and Scalar with exp. Transposing P is shared out so that they finish together."""
    if config.transposes_by_dma():
        return Route.DMA, Route.DMA, Route.SCALAR
    if nisa.get_nc_version() == nisa.nc_version.gen2:  # They share one port to PSUM, and Scalar copies faster.
        return (Route.SCALAR,)
    return Route.SCALAR, Route.VECTOR, Route.SCALAR


def _forward_footprint(problem: Problem) -> Footprint:
    size, sizes = bytes_of(problem.dtype), problem.sizes
    q_chunks, v_chunks = ceil_div(sizes.head_size, TILE), ceil_div(sizes.value_size, TILE)
    # Scores of five tiles, P of one, P^T of two groups, K of two sections, V of three and one before its transpose.
    per_key = 5 * 4 + size * (1 + 2 * GROUP_TILES + 2 * q_chunks + 4 * v_chunks) + problem.bytes_per_key()
    plain = problem.logits.only_scales() and not problem.tags.given()
    return Footprint(
        fixed=0 if plain else 4 * 4 * SCORE_PIECE,
        per_key=per_key,
        per_query_tile=TILE * size * q_chunks + 4 * sizes.value_size + 48,
    )
