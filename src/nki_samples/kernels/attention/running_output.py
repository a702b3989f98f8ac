"""What the forward pass keeps of a group between sections, and how that becomes o and lse."""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, ceil_div, chunk_runs, psum_tile, sbuf_tile
from ..transpose import copy_on_scalar_engine
from .online_softmax import OnlineSoftmax
from .problem import Problem, Queries, clear_padding, tile_columns
from .weighted_sum import WeightedSum


@dataclass
class RunningOutput(nl.NKIObject):
    problem: Problem
    queries: Queries
    o: nl.NkiTensor
    lse: nl.NkiTensor | None
    softmax: OnlineSoftmax
    totals: list[nl.NkiTensor | None]
    """For each tile that has seen a key, its unnormalised output, [rows, Dv] in fp32."""

    def tile_count(self) -> int:
        return len(self.totals)

    def add(self, weighted: WeightedSum, shrink: nl.NkiTensor, is_last: bool) -> None:
        """total = total * shrink + P V."""
        fresh = _by_query(weighted, self.problem.sizes.value_size)
        for at in range(len(weighted.tiles)):
            tile = weighted.tiles[at]
            part, total = fresh[0 : tile.rows.size(), at, :], self.totals[tile.index]
            if total != None:
                factor = shrink[0 : tile.rows.size(), tile.index]
                nisa.scalar_tensor_tensor(
                    dst=total, data=total, op0=nl.multiply, operand0=factor, op1=nl.add, operand1=part
                )
            elif is_last:
                self.totals[tile.index] = part  # It is normalised straight from PSUM.
            else:
                self.totals[tile.index] = sbuf_tile(part.shape)
                copy_on_scalar_engine(self.totals[tile.index], part)

    def store(self) -> None:
        problem, group = self.problem, self.queries.group
        normaliser = self.softmax.normaliser(problem.kept_share())
        for run in chunk_runs(group.rows.size()):
            result = sbuf_tile((run.size, run.count, problem.sizes.value_size), self.o.dtype)
            for at in range(run.count):
                total, factor = self.totals[run.first + at], normaliser[0 : run.size, run.first + at]
                if total == None:
                    nisa.memset(dst=result[:, at, :], value=0.0)
                else:
                    nisa.tensor_scalar(dst=result[:, at, :], data=total, op0=nl.multiply, operand0=factor)
            rows = self.o[group.batch, group.head, run.elements(group.rows.start), :]
            nisa.dma_copy(dst=rows.reshape_dim(0, (run.count, run.size)).permute((1, 0, 2)), src=result)
        if self.lse != None:
            lse = sbuf_tile((TILE, self.tile_count()), self.lse.dtype)
            hidden_at_run_time = problem.tags.given() or problem.logits.bias != None
            self.softmax.log_sum_exp(lse, hidden_at_run_time or problem.band.hides_a_whole_row(problem.sizes))
            clear_padding(lse, group)
            nisa.dma_copy(dst=self.lse[group.batch, group.head, :, tile_columns(group)], src=lse)


def start_output(problem: Problem, queries: Queries, o: nl.NkiTensor, lse: nl.NkiTensor | None) -> RunningOutput:
    tiles, softmax, sink = ceil_div(queries.group.rows.size(), TILE), OnlineSoftmax(), problem.load_sink(queries.group)
    if sink != None:
        softmax.start_from_sink(sink, tiles)
    return RunningOutput(problem, queries, o, lse, softmax, [None] * tiles)


def _by_query(weighted: WeightedSum, value_size: int) -> nl.NkiTensor:
    """P V as [128, tiles, Dv] in PSUM. It is summed with features on the partitions, but rescaled row by row."""
    by_query = psum_tile((TILE, len(weighted.tiles), len(weighted.sums) * TILE))
    for chunk in range(len(weighted.sums)):
        by_feature = sbuf_tile(weighted.sums[chunk].shape)
        copy_on_scalar_engine(by_feature, weighted.sums[chunk])
        for at in range(len(weighted.tiles)):
            rows = weighted.tiles[at].rows
            nisa.nc_transpose(
                dst=by_query[0 : rows.size(), at, nl.ds(chunk * TILE, by_feature.shape[0])],
                data=by_feature[:, rows.within(weighted.rows)],
                engine=nisa.engine.tensor,
            )
    return by_query[:, :, 0:value_size]
