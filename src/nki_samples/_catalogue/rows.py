"""The catalogue's entries for the norms, softmax and the losses.

A backward pass is given what the oracle's forward pass saves, so that it is judged alone.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from .. import oracles
from ..kernels import layers
from .entry import Case, Entry, Workload
from .formula import Inputs, formula_case, magnitude


class _Matrix(Inputs):
    def __init__(self, workload: Workload, shapes_only: bool) -> None:
        super().__init__(workload, shapes_only)
        self.workload, self.shape = workload, (workload.rows or workload.batch * workload.seq, workload.width)

    def saved(self, forward: Callable[[], Any], *positions: int) -> list[Any]:
        results = cache(forward)
        return [self.made(self.shape[:1], partial(lambda at: results()[at], at), "float32") for at in positions]

    def parameter(self) -> Any:
        return self.normal(self.shape[1:], mean=1, deviation=0.5)

    def probabilities(self, logarithms: bool) -> Any:
        def make() -> np.ndarray:
            values = oracles.softmax(self.rng.standard_normal(self.shape, np.float32) * 2, np.float32)
            return np.log(values) if logarithms else values

        return self.made(self.shape, make)

    def options(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self.workload, name) for name in names}

    def case(self, args: tuple[Any, ...], options: dict[str, Any], names: str, *judging: Any) -> Case:
        words = [f"{self.dtype}, {self.shape[0]} rows of {self.shape[1]}"]
        words += [name if value is True else f"{name} {value}" for name, value in options.items() if value]
        kwargs = options | self.options("tile_width")
        return formula_case(", ".join(words), args, kwargs, tuple(names.split()), *judging)


def _rms_norm_fwd(m: _Matrix) -> Case:
    args, options = (m.normal(m.shape, mean=0.5), m.parameter()), m.options("offset", "casting_mode")
    return m.case(args, options, "y rstd", lambda work: oracles.rms_norm(*args, **options, work=work))


def _norm_terms(dy: np.ndarray, weight: np.ndarray, rstd: np.ndarray, offset: float = 0) -> dict[str, float]:
    column = magnitude(dy).sum(axis=0).max()
    dx = (magnitude(dy) * (magnitude(weight) + abs(offset)) * rstd[:, None]).max()
    return {"dx": dx, "dweight": column, "dbias": column}


def _rms_norm_bwd(m: _Matrix) -> Case:
    dy, x, weight, options = m.normal(m.shape), m.normal(m.shape, mean=0.5), m.parameter(), m.options("offset")
    (rstd,) = m.saved(lambda: oracles.rms_norm(x), 1)
    return m.case(
        (dy, x, weight, rstd), options, "dx dweight",
        lambda work: oracles.rms_norm_gradients(dy, x, weight, **options, work=work),
        lambda: _norm_terms(dy, weight, rstd, **options),
    )  # fmt: skip


def _layer_norm_fwd(m: _Matrix) -> Case:
    args = (m.normal(m.shape, mean=0.5), m.parameter(), m.parameter())
    return m.case(
        args, {}, "y mean rstd",
        lambda work: oracles.layer_norm(*args, work=work),
        lambda: {"mean": magnitude(args[0]).mean(axis=1).max()},
    )  # fmt: skip


def _layer_norm_bwd(m: _Matrix) -> Case:
    dy, x, weight = m.normal(m.shape), m.normal(m.shape, mean=0.5), m.parameter()
    mean, rstd = m.saved(lambda: oracles.layer_norm(x), 1, 2)
    return m.case(
        (dy, x, weight, mean, rstd), {}, "dx dweight dbias",
        lambda work: oracles.layer_norm_gradients(dy, x, weight, work=work),
        lambda: _norm_terms(dy, weight, rstd),
    )  # fmt: skip


def _softmax_fwd(m: _Matrix) -> Case:
    x = m.normal(m.shape, deviation=2)
    return m.case((x,), {}, "y", partial(oracles.softmax, x))


def _softmax_bwd(m: _Matrix) -> Case:
    dy, y = m.normal(m.shape), m.probabilities(False)
    return m.case(
        (dy, y),
        {},
        "dx",
        partial(oracles.softmax_gradient, dy, y),
        lambda: {"dx": (magnitude(dy) * magnitude(y)).max()},
    )


def _kl_div_fwd(m: _Matrix) -> Case:
    options = m.options("reduction", "log_target")
    args = (m.probabilities(True), m.probabilities(options["log_target"]))
    return m.case(args, options, "loss", lambda work: oracles.kl_div(*args, **options, work=work))


def _kl_div_bwd(m: _Matrix) -> Case:
    options = m.options("reduction", "log_target")
    dloss = m.normal(m.shape if options["reduction"] == "none" else (1,), mean=2, dtype="float32")
    args = (dloss, m.probabilities(options["log_target"]))
    return m.case(args, options, "dlog_probs", lambda work: oracles.kl_div_gradient(*args, **options, work=work))


def _classified(m: _Matrix) -> tuple[Any, Any]:
    """Logits and their targets, of which every fifth is ignored."""
    count, classes = m.shape
    ignored = np.arange(count) % 5 == 2
    target = m.made((count,), lambda: np.where(ignored, -100, m.rng.integers(classes, size=count)), "int32")
    return m.normal(m.shape, deviation=2), target


def _cross_entropy_fwd(m: _Matrix) -> Case:
    args, options = _classified(m), m.options("label_smoothing")
    return m.case(
        args, options, "loss row_max row_sum", lambda work: oracles.cross_entropy(*args, **options, work=work)
    )


def _cross_entropy_bwd(m: _Matrix) -> Case:
    dloss, (logits, target) = m.normal(m.shape[:1], dtype="float32"), _classified(m)
    saved, options = m.saved(lambda: oracles.cross_entropy(logits, target), 1, 2), m.options("label_smoothing")
    return m.case(
        (dloss, logits, target, *saved), options, "dlogits",
        lambda work: oracles.cross_entropy_gradient(dloss, logits, target, **options, work=work),
        lambda: {"dlogits": magnitude(dloss).max()},
    )  # fmt: skip


def _entry(kernel: Any, summary: str, make: Callable[[_Matrix], Case]) -> Entry:
    return Entry(kernel, summary, lambda workload, shapes_only: make(_Matrix(workload, shapes_only)))


ROW_KERNELS = (
    _entry(layers.rms_norm_fwd, "RMSNorm of each row, with Llama's or Gemma's rounding.", _rms_norm_fwd),
    _entry(layers.rms_norm_bwd, "Its gradients.", _rms_norm_bwd),
    _entry(layers.layer_norm_fwd, "LayerNorm of each row.", _layer_norm_fwd),
    _entry(layers.layer_norm_bwd, "Its gradients.", _layer_norm_bwd),
    _entry(layers.softmax_fwd, "Softmax of each row.", _softmax_fwd),
    _entry(layers.softmax_bwd, "Its gradient.", _softmax_bwd),
    _entry(layers.kl_div_fwd, "KL divergence of log-probabilities from a target.", _kl_div_fwd),
    _entry(layers.kl_div_bwd, "Its gradient.", _kl_div_bwd),
    _entry(layers.cross_entropy_fwd, "Cross entropy of each row of logits and its class.", _cross_entropy_fwd),
    _entry(layers.cross_entropy_bwd, "Its gradient.", _cross_entropy_bwd),
)
