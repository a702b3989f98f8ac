"""Cases for the kernels whose oracle is one plain formula, and their random inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from ..emulator import Spec
from ..oracles import Verdict, judge
from .entry import Case, Workload, WorkloadError


class Inputs:
    """Makes a workload's arrays, or with `shapes_only` their Specs."""

    def __init__(self, workload: Workload, shapes_only: bool) -> None:
        if workload.npz is not None:
            raise WorkloadError("--npz holds the inputs of attention; this kernel takes only random ones")
        self.dtype, self.rng = workload.dtype or "bfloat16", np.random.default_rng(workload.seed)
        self._shapes_only = shapes_only

    def made(self, shape: tuple[int, ...], make: Callable[[], Any], dtype: str | None = None) -> Any:
        dtype = dtype or self.dtype
        return Spec(shape, dtype) if self._shapes_only else make().astype(dtype)

    def normal(self, shape: tuple[int, ...], mean: float = 0, deviation: float = 1, dtype: str | None = None) -> Any:
        return self.made(shape, lambda: self.rng.standard_normal(shape, np.float32) * deviation + mean, dtype)


def formula_case(
    description: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    names: tuple[str, ...],
    formula: Callable[[Any], Any],
    terms: Callable[[], Mapping[str, float]] = dict,
) -> Case:
    """`formula(work)` gives the results called `names`. `terms()` gives `judge` its terms, for those that cancel.

    The tolerance comes from the formula in float32, so a 16-bit result may be rounded once and no more.
    """

    @cache
    def expected() -> list[Any]:
        return [_as_tuple(formula(work)) for work in (np.float64, np.float32)]

    def verdicts(results: Any) -> list[Verdict]:
        sizes = terms()
        return [
            judge(actual, exact, plain, name, sizes.get(name, 0.0))
            for name, actual, exact, plain in zip(names, _as_tuple(results), *expected(), strict=True)
        ]

    return Case(description, args, kwargs, verdicts, flops=0, matmul_dtype="float32")


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def magnitude(x: np.ndarray) -> np.ndarray:
    return np.abs(x.astype(np.float64))
