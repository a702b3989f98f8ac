"""The keys' side of the backward pass: a section on chip, and the way of its dK and dV to HBM."""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import Span, sbuf_tile
from ..transpose import Transposer
from .gradient_sum import GradientSum, store_zeros, zero_gradient
from .plan import Plan, Visit
from .problem import Keys, Problem, load_features


@dataclass
class KeyGradients(nl.NKIObject):
    problem: Problem
    dk: nl.NkiTensor
    dv: nl.NkiTensor
    partial_dk: nl.NkiTensor
    partial_dv: nl.NkiTensor
    """One head's sums in fp32, between two visits to a section. None if no section is visited twice."""


@dataclass
class Section(nl.NKIObject):
    visit: Visit
    keys: Keys
    v: list[nl.NkiTensor]
    results: KeyGradients
    transposer: Transposer
    k_by_key: list[nl.NkiTensor] = None  # type: ignore[assignment]
    dk: GradientSum = None  # type: ignore[assignment]
    dv: GradientSum = None  # type: ignore[assignment]

    def open(self) -> None:
        """Start the sums, or take them up where the last visit left them."""
        span, results, sizes = self.visit.keys, self.results, self.results.problem.sizes
        self.k_by_key = []
        for chunk in self.keys.k:
            self.k_by_key.append(self.transposer.transposed(chunk))
        if self.visit.is_first:
            self.dk = zero_gradient(sizes.head_size, span)
            self.dv = zero_gradient(sizes.value_size, span)
        else:
            self.dk = GradientSum(span, load_features(results.partial_dk, span, nl.float32))
            self.dv = GradientSum(span, load_features(results.partial_dv, span, nl.float32))

    def close(self) -> None:
        visit, results, problem = self.visit, self.results, self.results.problem
        if not visit.is_last:
            self.dk.store(results.partial_dk, 1.0)
            self.dv.store(results.partial_dv, 1.0)
            return
        dk, dv = self.dk, self.dv
        if visit.shared:
            dk, dv = _own_half_of_both_cores(dk), _own_half_of_both_cores(dv)
        dk.store(results.dk[visit.batch, visit.kv_head], problem.logits.scale / problem.kept_share())
        dv.store(results.dv[visit.batch, visit.kv_head], 1.0 / problem.kept_share())


def _own_half_of_both_cores(gradient: GradientSum) -> GradientSum:
    """Each core has summed its own queries. They swap halves of the keys, and each completes one half."""
    core, span = nl.program_id(0), gradient.tokens
    # The halves travel in one size, so with an odd number of keys both hold the middle one. Core 0 keeps it.
    size = (span.size() + 1) // 2
    halves = (Span(span.start, span.start + size), Span(span.end - size, span.end))
    kept = Span(span.start + size, span.end) if core == 1 else halves[0]
    chunks = []
    for total in gradient.chunks:
        received = sbuf_tile((total.shape[0], size))
        sent = total[:, halves[1 - core].within(span)]
        nisa.sendrecv(src=sent, dst=received, send_to_rank=1 - core, recv_from_rank=1 - core, pipe_id=0)
        if kept.size() > 0:
            nisa.tensor_tensor(dst=received, data1=received, data2=total[:, halves[core].within(span)], op=nl.add)
            chunks.append(received[:, kept.within(halves[core])])
    return GradientSum(kept, chunks)


def start_key_gradients(problem: Problem, plan: Plan) -> KeyGradients:
    """Allocate dk and dv, and zero them for the keys that no query sees."""
    sizes, partial_dk, partial_dv = problem.sizes, None, None
    heads = (sizes.batch, sizes.kv_heads)
    dk = nl.ndarray(heads + (sizes.head_size, sizes.k_len), dtype=problem.dtype, buffer=nl.shared_hbm)
    dv = nl.ndarray(heads + (sizes.value_size, sizes.k_len), dtype=problem.dtype, buffer=nl.shared_hbm)
    for visit in plan.visits:
        if not visit.is_last and partial_dk == None:
            partial_dk = nl.ndarray((sizes.head_size, sizes.k_len), dtype=nl.float32, buffer=nl.private_hbm)
            partial_dv = nl.ndarray((sizes.value_size, sizes.k_len), dtype=nl.float32, buffer=nl.private_hbm)
    gradients = (dk, dv)
    for unseen in (Span(0, plan.keys.start), Span(plan.keys.end, sizes.k_len)):
        for at in range(nl.program_id(0), 2, nl.num_programs(0)):
            if unseen.size() > 0:
                store_zeros(gradients[at].flatten_dims(0, 2)[:, unseen.whole()])
    return KeyGradients(problem, dk, dv, partial_dk, partial_dv)
