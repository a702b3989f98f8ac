"""The catalogue's entries for the tutorials, rung by rung."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from .. import oracles
from ..tutorials import addition, attention, matmul, pooling, transposes
from .entry import Case, Entry, Workload
from .formula import Inputs, formula_case
from .matmul_and_scan import matrix_shape, product_case


def _matrices_case(count: int, formula: Callable[..., np.ndarray], workload: Workload, shapes_only: bool) -> Case:
    inputs, shape = Inputs(workload, shapes_only), matrix_shape(workload)
    args = tuple(inputs.normal(shape) for _ in range(count))
    description = f"{inputs.dtype}, {shape[0]} rows of {shape[1]}"
    return formula_case(description, args, {}, ("out",), lambda work: formula(*args, work))


def _pooling_case(workload: Workload, shapes_only: bool) -> Case:
    inputs, side, size = Inputs(workload, shapes_only), workload.image_size, workload.pool_size
    x = inputs.normal((workload.channels, side, side))
    description = f"{inputs.dtype}, {workload.channels} channels of {side} x {side}, windows of {size} x {size}"
    return formula_case(description, (x, size), {}, ("out",), partial(oracles.average_pool, x, size))


def _attention_case(workload: Workload, shapes_only: bool) -> Case:
    inputs, queries, keys = Inputs(workload, shapes_only), workload.seq, workload.kv_seq or workload.seq
    size, value_size = workload.head_size, workload.value_size or workload.head_size
    q, k, v = (inputs.normal(shape) for shape in ((size, queries), (size, keys), (keys, value_size)))

    @cache
    def expected(dtype: Any) -> np.ndarray:
        one_head = (q.T[None, None], k.T[None, None], v[None, None])
        return oracles.attention(*one_head, oracles.AttentionOptions(), dtype)[0][0, 0]

    return Case(
        f"{inputs.dtype}, one head, {queries} x {keys} tokens, head size {size}, no mask", (q, k, v), {},
        lambda out: [oracles.judge(out, expected(None), expected(q.dtype), "out")],
        flops=2 * queries * keys * (size + value_size), matmul_dtype=inputs.dtype,
    )  # fmt: skip


def _ladder(make_case: Callable[[Workload, bool], Case], *rungs: tuple[Any, str]) -> tuple[Entry, ...]:
    return tuple(
        Entry(kernel, f"Tutorial, rung {number}: {change}.", make_case)
        for number, (kernel, change) in enumerate(rungs, start=1)
    )


LADDERS = {
    "addition": _ladder(
        partial(_matrices_case, 2, oracles.add),
        (addition.add_small_tiles, "a + b in square tiles"),
        (addition.add_wide_tiles, "wide tiles"),
        (addition.add_two_cores, "the rows shared between two cores"),
    ),
    "transposes": _ladder(
        partial(_matrices_case, 1, lambda x, work: x.T.astype(work)),
        (transposes.transpose_strided, "x.T by a strided copy"),
        (transposes.transpose_by_tensor_engine, "on the Tensor Engine"),
        (transposes.transpose_by_dma, "by the DMA engines' own transpose"),
    ),
    "pooling": _ladder(
        _pooling_case,
        (pooling.pool_strided_loads, "average pooling with strides in HBM"),
        (pooling.pool_strided_views, "the strides in SBUF"),
        (pooling.pool_access_pattern, "one reduction over an access pattern"),
    ),
    "matmul": _ladder(
        partial(product_case, a_transposed=True, b_transposed=False),
        (matmul.matmul_tiled, "a matmul that loads each tile as it needs it"),
        (matmul.matmul_reuse_b, "a strip of b stays on the chip"),
        (matmul.matmul_wide_loads, "wider loads of a"),
        (matmul.matmul_blocked, "a wider strip of b"),
    ),
    "attention": _ladder(
        _attention_case,
        (attention.attention_plain, "attention as three operators"),
        (attention.attention_lean_softmax, "a softmax of two passes"),
        (attention.attention_fused, "the scores stay on the chip"),
        (attention.attention_online, "online softmax"),
        (attention.attention_pipelined, "a pipeline of three stages"),
    ),
}
TUTORIALS = tuple(entry for ladder in LADDERS.values() for entry in ladder)
