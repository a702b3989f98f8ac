"""One attention problem, as the operators pass it around: its tensors, its options and its sizes."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    q: Tensor
    """(B, H, Sq, D)"""
    k: Tensor
    """(B, Hkv, Sk, D)"""
    v: Tensor
    """(B, Hkv, Sk, Dv)"""
    bias: Tensor | None = None
    """(B or 1, H or 1, Sq or 1, Sk)"""
    sinks: Tensor | None = None
    """(B, H) in float32"""
    key_mask: Tensor | None = None
    """(B, Sk) in uint8"""
    segment_ids: Tensor | None = None
    """(B, Sk) in int32"""
    q_segment_ids: Tensor | None = None
    """(B, Sq) in int32, given with `segment_ids`"""
    seed: Tensor | None = None
    """(1,) in int32, given with dropout"""


class Options(NamedTuple):
    """What the kernels are compiled for. A limit of -1 is none."""

    scale: float | None = None
    causal: bool = False
    sliding_window: int = -1
    left: int = -1
    right: int = -1
    max_segment_length: int | None = None
    q_offset: int = 0
    dropout_p: float = 0.0
    softcap: float | None = None

    def reach(self) -> tuple[int | None, int | None]:
        """How many keys a query sees before and after its position, where there is a limit."""
        segment = -1 if self.max_segment_length is None else self.max_segment_length - 1
        before = [limit for limit in (self.sliding_window - 1, self.left, segment) if limit >= 0]
        after = [limit for limit in (0 if self.causal else -1, self.right, segment) if limit >= 0]
        return min(before, default=None), min(after, default=None)

    def sees_any(self, rows: int, keys: int) -> bool:
        """Whether the compile-time masks leave any of `rows` queries any of `keys` keys."""
        before, after = self.reach()
        return (before is None or self.q_offset - before < keys) and (after is None or self.q_offset + rows + after > 0)

    def keywords(self) -> dict[str, Any]:
        """As both kernels take them. Only autocast rounds float32 tensors, so the kernels must not."""
        return {
            "softmax_scale": self.scale,
            "use_causal_mask": self.causal,
            "sliding_window": self.sliding_window,
            "window": None if self.left == self.right == -1 else (self.left, self.right),
            "max_segment_length": self.max_segment_length,
            "q_offset": self.q_offset,
            "dropout_p": self.dropout_p,
            "softcap": self.softcap,
            "mixed_precision": False,
        }


class Piece(NamedTuple):
    """A part of a problem, by the indices that it covers."""

    batch: slice
    heads: slice
    kv_heads: slice
    rows: slice
    keys: slice

    @property
    def of_queries(self) -> tuple[slice, ...]:
        return self.batch, self.heads, self.rows

    @property
    def of_keys(self) -> tuple[slice, ...]:
        return self.batch, self.kv_heads, self.keys

    def of_bias(self, bias: Tensor) -> tuple[slice, ...]:
        spans = (self.batch, self.heads, self.rows, self.keys)
        return tuple(slice(None) if size == 1 else span for size, span in zip(bias.shape, spans, strict=True))

    def inputs(self, whole: Inputs, number: int) -> Inputs:
        """The tensors of the piece with this number.

        Dropout hashes indices that restart in every launch, so each number gets a seed of its own. A sink counts once
        in a row's softmax, so it goes with the first keys.
        """
        return Inputs(
            whole.q[self.of_queries],
            whole.k[self.of_keys],
            whole.v[self.of_keys],
            None if whole.bias is None else whole.bias[self.of_bias(whole.bias)],
            None if whole.sinks is None or self.keys.start else whole.sinks[self.batch, self.heads],
            None if whole.key_mask is None else whole.key_mask[self.batch, self.keys],
            None if whole.segment_ids is None else whole.segment_ids[self.batch, self.keys],
            None if whole.q_segment_ids is None else whole.q_segment_ids[self.batch, self.rows],
            None if whole.seed is None else whole.seed ^ number,
        )

    def options(self, whole: Options) -> Options:
        return whole._replace(q_offset=whole.q_offset + self.rows.start - self.keys.start)
