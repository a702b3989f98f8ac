"""The catalogue's entries for the matmul and the selective scan."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from .. import oracles
from ..kernels.matmul import matmul
from ..kernels.selective_scan import selective_scan
from .entry import Case, Entry, Workload
from .formula import Inputs, formula_case


def matrix_shape(workload: Workload) -> tuple[int, int]:
    return workload.rows or workload.batch * workload.seq, workload.width


def product_case(
    workload: Workload, shapes_only: bool, a_transposed: bool, b_transposed: bool, float8: str | None = None
) -> Case:
    """A call with the two operands and nothing else."""
    inputs, (height, width), depth = Inputs(workload, shapes_only), matrix_shape(workload), workload.depth
    dtype = f"float8_{float8}" if float8 else inputs.dtype
    a = inputs.normal((depth, height) if a_transposed else (height, depth), dtype=dtype)
    b = inputs.normal((width, depth) if b_transposed else (depth, width), dtype=dtype)
    words = [f"{dtype}, M {height}, N {width}, K {depth}"]
    words += [f"{name} transposed" for name, given in (("a", a_transposed), ("b", b_transposed)) if given]

    def formula(work: Any) -> np.ndarray:
        return oracles.matmul(a.T if a_transposed else a, b.T if b_transposed else b, work)

    # The partial sums are about sqrt(K) in size, even where the few elements of a small result cancel to less.
    case = formula_case(", ".join(words), (a, b), {}, ("out",), formula, lambda: {"out": depth**0.5})
    return replace(case, flops=2 * height * width * depth, matmul_dtype=dtype)


def _matmul_case(workload: Workload, shapes_only: bool) -> Case:
    layouts = {"a_transposed": workload.a_transposed, "b_transposed": workload.b_transposed}
    case = product_case(workload, shapes_only, workload.a_transposed, workload.b_transposed, workload.float8)
    return replace(case, kwargs=layouts | {"out_dtype": workload.dtype})


def _scan_case(workload: Workload, shapes_only: bool) -> Case:
    """Every option that a Mamba layer uses, with step sizes and rates near those that it starts from."""
    inputs, channels, states = Inputs(workload, shapes_only), workload.channels, workload.state_size
    signal, selection = (workload.batch, channels, workload.seq), (workload.batch, states, workload.seq)
    rates = inputs.made((channels, states), lambda: -inputs.rng.uniform(0.5, 16, (channels, states)), "float32")
    args = (inputs.normal(signal), inputs.normal(signal), rates, inputs.normal(selection), inputs.normal(selection))
    options = {
        "D": inputs.normal((channels,), dtype="float32"),
        "z": inputs.normal(signal),
        "delta_bias": inputs.normal((channels,), mean=-4, dtype="float32"),
        "delta_softplus": True,
    }
    return formula_case(
        f"{inputs.dtype}, batch {workload.batch}, {channels} channels, {workload.seq} steps, state size {states}",
        args, options | {"return_last_state": True}, ("y", "state"),
        lambda work: oracles.selective_scan(*args, **options, work=work),
    )  # fmt: skip


MATMUL = Entry(matmul, "a @ b for any sizes, in 32, 16 or 8 bits.", _matmul_case)
SELECTIVE_SCAN = Entry(selective_scan, "Mamba's selective scan, forward.", _scan_case)
