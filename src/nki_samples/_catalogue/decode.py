"""The catalogue's entry for split-K decode attention."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..emulator import Spec
from ..kernels.attention import flash_decode
from ..oracles import Verdict, decode_attention, judge
from .entry import Case, Entry, Workload, WorkloadError

_NOT_IN_THE_FORMULA = ("num_splits", "finite_cache")


@dataclass(frozen=True)
class DecodeCall:
    """The arguments of `flash_decode`, and how to judge its results."""

    q: Any
    k_cache: Any
    v_cache: Any
    lengths: Any
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def args(self) -> tuple[Any, ...]:
        return self.q, self.k_cache, self.v_cache, self.lengths

    @cached_property
    def _formulas(self) -> list[tuple[np.ndarray, np.ndarray]]:
        options = {name: value for name, value in self.options.items() if name not in _NOT_IN_THE_FORMULA}
        return [decode_attention(*self.args, **options, dtype=dtype) for dtype in (None, self.q.dtype)]

    def judge(self, results: Any) -> list[Verdict]:
        return [judge(*each) for each in zip(results, *self._formulas, ("o", "lse"), strict=True)]

    def _unseen(self) -> np.ndarray:
        """(B, S): the slots of a contiguous cache that no token sees."""
        slots, lengths = np.arange(self.k_cache.shape[2]), self.lengths[:, None].astype(np.int64)
        unseen = slots >= np.minimum(lengths, self.options.get("max_length") or slots.size)
        if (key_mask := self.options.get("key_mask")) is not None:
            unseen |= key_mask == 0
        if (window := self.options.get("sliding_window", -1)) != -1:
            unseen |= slots <= lengths - self.q.shape[2] - window
        return unseen

    def poisoned(self) -> DecodeCall:
        """With NaN in every slot that no token sees."""
        unseen = self._unseen()[:, None, :, None]
        k, v = (np.where(unseen, np.array(np.nan, cache.dtype), cache) for cache in (self.k_cache, self.v_cache))
        return replace(self, k_cache=k, v_cache=v)

    def paged(self, page_size: int, seed: int = 0) -> DecodeCall:
        """With the caches cut into shuffled pages, and -1 in the table for each page that no token sees."""
        batch, kv_heads, slots, _ = self.k_cache.shape
        pages = slots // page_size
        table = np.random.default_rng(seed).permutation(batch * pages).astype(np.int32)

        def pool(cache: Any) -> Any:
            if isinstance(cache, Spec):
                return Spec((batch * pages, kv_heads, page_size, cache.shape[3]), cache.dtype)
            by_page = cache.reshape(batch, kv_heads, pages, page_size, -1).swapaxes(1, 2)
            return by_page.reshape(batch * pages, kv_heads, page_size, -1)[np.argsort(table)]

        entries = np.where(self._unseen().reshape(batch, pages, -1).all(axis=2), -1, table.reshape(batch, pages))
        options = self.options | {"block_table": entries}
        return replace(self, k_cache=pool(self.k_cache), v_cache=pool(self.v_cache), options=options)


def decode_call(workload: Workload, shapes_only: bool) -> DecodeCall:
    """The first sequence fills its cache, and the others have random lengths."""
    dtype, rng = workload.dtype or "bfloat16", np.random.default_rng(workload.seed)
    batch, kv_heads, slots = workload.batch, workload.kv_heads or workload.heads, workload.kv_seq or workload.seq
    if workload.npz is not None:
        raise WorkloadError("--npz holds inputs of flash_fwd, and flash_decode takes only random ones")
    if workload.heads % kv_heads:
        raise WorkloadError(
            f"there are {workload.heads} heads and {kv_heads} KV heads; heads must be a multiple of those"
        )
    if slots % (workload.page_size or 1):
        raise WorkloadError(f"the cache has {slots} slots, which is no multiple of --page-size {workload.page_size}")
    size, value_size = workload.head_size, workload.value_size or workload.head_size
    q, k, v = (
        Spec(shape, dtype) if shapes_only else rng.standard_normal(shape, np.float32).astype(dtype)
        for shape in (
            (batch, workload.heads, workload.new_tokens, size),
            (batch, kv_heads, slots, size),
            (batch, kv_heads, slots, value_size),
        )
    )
    options = {
        "softmax_scale": workload.scale,
        "num_splits": workload.num_splits,
        "sliding_window": workload.sliding_window or -1,
        "softcap": workload.softcap,
        "finite_cache": workload.finite_cache,
    }
    call = DecodeCall(q, k, v, np.array([slots, *rng.integers(0, slots + 1, batch - 1)], np.int32), options)
    if not shapes_only and not workload.finite_cache:
        call = call.poisoned()
    return call if workload.page_size is None else call.paged(workload.page_size, workload.seed)


def _decode_case(workload: Workload, shapes_only: bool) -> Case:
    call = decode_call(workload, shapes_only)
    (batch, heads, tokens, size), slots = call.q.shape, workload.kv_seq or workload.seq
    parts = [
        f"{call.q.dtype}, batch {batch}, {heads} heads on {call.k_cache.shape[1]}, {tokens} x {slots} tokens",
        f"head size {size}",
        "finite cache" if workload.finite_cache else "NaN in unused slots",
        *(
            f"{name} {value}"
            for name in ("value_size", "page_size", "num_splits", "sliding_window", "softcap")
            if (value := getattr(workload, name))
        ),
    ]
    seen = np.clip(call.lengths[:, None] - np.arange(tokens), 0, workload.sliding_window or slots).sum()
    flops = 2 * heads * int(seen) * (size + call.v_cache.shape[3])
    return Case(", ".join(parts), call.args, call.options, call.judge, flops, str(call.q.dtype))


FLASH_DECODE = Entry(flash_decode, "Split-K attention of a few new tokens over a cache.", _decode_case)
