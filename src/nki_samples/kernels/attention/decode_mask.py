"""Which slots of the cache a new token sees. Lengths are known only at run time, so this hides and never skips.

A token sees one range of positions. The same comparison with a range hides scores and finds the slots to clear.
"""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, Span, sbuf_tile
from .decode_plan import DecodePlan
from .decode_problem import DecodeProblem
from .decode_tiles import divided_partitions
from .mask import HIDDEN_SCORE


@dataclass
class SeenRange(nl.NKIObject):
    """The first and the last position, as fp32 columns. Without `first`, it starts at 0."""

    first: nl.NkiTensor | None
    last: nl.NkiTensor

    def excludes(self, positions: nl.NkiTensor, origin: int) -> nl.NkiTensor:
        """A predicate: whether origin + position lies outside."""
        live, outside = slice(0, positions.shape[0]), sbuf_tile(positions.shape, nl.uint8)
        nisa.tensor_scalar(
            dst=outside, data=positions, op0=nl.add, operand0=float(origin), op1=nl.greater, operand1=self.last[live, :]
        )
        if self.first != None:
            early = sbuf_tile(positions.shape, nl.uint8)
            nisa.tensor_scalar(
                dst=early, data=positions, op0=nl.add, operand0=float(origin), op1=nl.less, operand1=self.first[live, :]
            )
            nisa.tensor_tensor(dst=outside, data1=outside, data2=early, op=nl.maximum, engine=nisa.engine.vector)
        return outside


@dataclass
class SequenceMask(nl.NKIObject):
    score_positions: nl.NkiTensor
    slot_positions: nl.NkiTensor
    by_row: SeenRange
    """What the token on each partition of the scores sees."""
    by_any: SeenRange | None
    """What any token of the sequence sees. Only clearing and paging need it."""

    def hide(self, scores: nl.NkiTensor, keys: Span) -> None:
        """Overwrite the hidden entries of a split's scores, [height, depth, partitions of the split]."""
        hidden = self.by_row.excludes(self.score_positions[0 : scores.shape[0], :, 0 : scores.shape[2]], keys.start)
        nisa.tensor_copy_predicated(dst=scores, src=HIDDEN_SCORE, predicate=hidden)

    def unseen_slots(self, keys: Span, partitions: int) -> nl.NkiTensor | None:
        """A predicate on the slots of a split, [partitions, run]."""
        return None if self.by_any == None else self.by_any.excludes(self.slot_positions[0:partitions, :], keys.start)


@dataclass
class DecodeMask(nl.NKIObject):
    """What all sequences share. Positions count from the start of a split."""

    problem: DecodeProblem
    score_positions: nl.NkiTensor
    slot_positions: nl.NkiTensor
    tokens: nl.NkiTensor
    """Which of the new tokens each partition of the scores belongs to."""

    def of_sequence(self, batch: int) -> SequenceMask:
        problem, by_any = self.problem, None
        length, start = _broadcast_entry(problem.lengths, batch), _broadcast_entry(problem.starts, batch)
        by_row = self._range(length, start, self.tokens, self.tokens)
        if not problem.finite_cache or problem.block_table != None:
            by_any = self._range(length, start, 0.0, float(problem.sizes.q_len - 1))
        return SequenceMask(self.score_positions, self.slot_positions, by_row, by_any)

    def _range(
        self,
        length: nl.NkiTensor,
        start: nl.NkiTensor | None,
        earliest: nl.NkiTensor | float,
        latest: nl.NkiTensor | float,
    ) -> SeenRange:
        """From the first key that the new token `earliest` sees to the last that `latest` sees."""
        sizes, window = self.problem.sizes, self.problem.window
        first, last = start, sbuf_tile((TILE, 1))
        nisa.tensor_scalar(
            dst=last, data=length, op0=nl.subtract, operand0=float(sizes.q_len), op1=nl.add, operand1=latest
        )
        nisa.tensor_scalar(dst=last, data=last, op0=nl.minimum, operand0=float(sizes.k_len - 1))
        if window != None:
            first, back = sbuf_tile((TILE, 1)), float(sizes.q_len - 1) + float(window)
            nisa.tensor_scalar(dst=first, data=length, op0=nl.subtract, operand0=back, op1=nl.add, operand1=earliest)
            if start != None:
                nisa.tensor_scalar(dst=first, data=first, op0=nl.maximum, operand0=start)
        return SeenRange(first, last)


def make_decode_mask(problem: DecodeProblem, plan: DecodePlan) -> DecodeMask:
    slot_positions, score_positions = sbuf_tile((TILE, plan.run())), sbuf_tile((TILE, plan.depth, TILE))
    lane_starts, lanes = sbuf_tile((TILE, 1)), divided_partitions(0, plan.groups[0].size())[0]
    nisa.iota(dst=slot_positions, pattern=[[1, plan.run()]], channel_multiplier=plan.run())
    nisa.iota(dst=score_positions, pattern=[[1, plan.depth], [plan.run(), TILE]])
    nisa.tensor_scalar(dst=lane_starts, data=lanes, op0=nl.multiply, operand0=float(plan.depth))
    nisa.tensor_scalar(dst=score_positions, data=score_positions, op0=nl.add, operand0=lane_starts)
    return DecodeMask(problem, score_positions, slot_positions, divided_partitions(0, problem.sizes.q_len)[1])


def _broadcast_entry(vector: nl.NkiTensor | None, batch: int) -> nl.NkiTensor | None:
    """vector[batch] on every partition, in fp32."""
    if vector == None:
        return None
    column = sbuf_tile((TILE, 1))
    nisa.dma_copy(dst=column, src=vector.ap([[0, TILE], [1, 1]], offset=batch))
    return column
