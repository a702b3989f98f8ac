"""Norms, softmax and losses of the rows of a matrix, and their gradients, by the plain formulas.

All is computed in `work`: float64 for the exact result, and float32 for the error that sets a kernel's tolerance.
"""

from __future__ import annotations

from typing import Any

import numpy as np

Array = np.ndarray


def _normalised(x: Array, eps: float, centres: bool, work: Any) -> tuple[Array, Array, Array]:
    x = x.astype(work)
    mean = x.mean(axis=1, keepdims=True) if centres else np.zeros((len(x), 1), work)
    rstd = 1 / np.sqrt(np.square(x - mean).mean(axis=1, keepdims=True) + work(eps))
    return (x - mean) * rstd, mean[:, 0], rstd[:, 0]


def _gain(weight: Array | None, offset: float, work: Any) -> Any:
    return work(1) if weight is None else weight.astype(work) + work(offset)


def _norm_gradients(dy: Array, x: Array, gain: Any, eps: float, centres: bool, work: Any) -> tuple[Array, Array, Array]:
    n, _, rstd = _normalised(x, eps, centres, work)
    dy = dy.astype(work)
    m = dy * gain
    dx = m - n * (m * n).mean(axis=1, keepdims=True) - (m.mean(axis=1, keepdims=True) if centres else 0)
    return dx * rstd[:, None], (dy * n).sum(axis=0), dy.sum(axis=0)


def rms_norm(
    x: Array,
    weight: Array | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: str = "llama",
    work: Any = np.float64,
) -> tuple[Array, Array]:
    """y and rstd. The exact result is the same in every casting mode."""
    n, _, rstd = _normalised(x, eps, False, work)
    if work is not np.float64 and casting_mode != "gemma":
        n = n.astype(x.dtype).astype(work)
    return n * _gain(weight, offset, work), rstd


def rms_norm_gradients(
    dy: Array, x: Array, weight: Array | None = None, eps: float = 1e-6, offset: float = 0.0, work: Any = np.float64
) -> tuple[Array, Array]:
    """dx and dweight."""
    return _norm_gradients(dy, x, _gain(weight, offset, work), eps, False, work)[:2]


def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5, work: Any = np.float64
) -> tuple[Array, Array, Array]:
    """y, mean and rstd."""
    n, mean, rstd = _normalised(x, eps, True, work)
    return n * _gain(weight, 0.0, work) + (0 if bias is None else bias.astype(work)), mean, rstd


def layer_norm_gradients(
    dy: Array, x: Array, weight: Array | None = None, eps: float = 1e-5, work: Any = np.float64
) -> tuple[Array, Array, Array]:
    """dx, dweight and dbias."""
    return _norm_gradients(dy, x, _gain(weight, 0.0, work), eps, True, work)


def _exponentials(x: Array) -> tuple[Array, Array, Array]:
    """exp(x - max), max and the sum. For a row that is all -inf, the first is 0 and the other two are finite."""
    top = np.maximum(x.max(axis=1), np.finfo(np.float32).min)
    exps = np.exp(x - top[:, None])
    return exps, top, np.maximum(exps.sum(axis=1), 0.5)


def softmax(x: Array, work: Any = np.float64) -> Array:
    exps, _, total = _exponentials(x.astype(work))
    return exps / total[:, None]


def softmax_gradient(dy: Array, y: Array, work: Any = np.float64) -> Array:
    dy, y = dy.astype(work), y.astype(work)
    return y * (dy - (y * dy).sum(axis=1, keepdims=True))


def _divisor(reduction: str, target: Array) -> int:
    return {"none": 1, "sum": 1, "batchmean": len(target), "mean": target.size}[reduction]


def kl_div(
    log_probs: Array, target: Array, reduction: str = "batchmean", log_target: bool = False, work: Any = np.float64
) -> Array:
    """(rows, width) without a reduction, else (1,). An element whose target probability is 0 gives 0."""
    t = target.astype(work)
    with np.errstate(divide="ignore", invalid="ignore"):
        probabilities, logs = (np.exp(t), t) if log_target else (t, np.log(t))
        terms = np.where(probabilities == 0, 0, probabilities * (logs - log_probs.astype(work)))
    return terms if reduction == "none" else terms.sum().reshape(1) / _divisor(reduction, target)


def kl_div_gradient(
    dloss: Array, target: Array, reduction: str = "batchmean", log_target: bool = False, work: Any = np.float64
) -> Array:
    t = target.astype(work)
    return -(np.exp(t) if log_target else t) * dloss.astype(work) / _divisor(reduction, target)


def cross_entropy(
    logits: Array, target: Array, ignore_index: int = -100, label_smoothing: float = 0.0, work: Any = np.float64
) -> tuple[Array, Array, Array]:
    """Each row's loss, its maximum, and its sum of exp(logits - maximum)."""
    x, counted = logits.astype(work), target != ignore_index
    _, top, total = _exponentials(x)
    surprise = np.log(total)[:, None] - (x - top[:, None])
    loss = surprise[np.arange(len(x)), np.where(counted, target, 0)]
    if label_smoothing:
        loss = (1 - label_smoothing) * loss + label_smoothing * surprise.mean(axis=1)
    return np.where(counted, loss, 0), top, total


def cross_entropy_gradient(
    dloss: Array,
    logits: Array,
    target: Array,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    work: Any = np.float64,
) -> Array:
    classes = logits.shape[1]
    wanted = (np.arange(classes) == target[:, None]).astype(work) * (1 - label_smoothing) + label_smoothing / classes
    return (softmax(logits, work) - wanted) * np.where(target != ignore_index, dloss.astype(work), 0)[:, None]
