"""The catalogue's entries for flash attention."""

from __future__ import annotations

import zipfile
from typing import Any

import ml_dtypes
import numpy as np

from ..emulator import Spec
from ..kernels.attention import FlashConfig, flash_attn_bwd, flash_fwd
from ..oracles import AttentionOptions
from .attention_call import AttentionCall, swapped
from .entry import FLOAT_TYPES, Case, Entry, Workload, WorkloadError


def _random_inputs(workload: Workload, shapes_only: bool) -> list[Any]:
    dtype, rng = workload.dtype or "bfloat16", np.random.default_rng(workload.seed)
    queries = (workload.batch, workload.heads, workload.seq)
    keys = (workload.batch, workload.kv_heads or workload.heads, workload.kv_seq or workload.seq)
    size, value_size = workload.head_size, workload.value_size or workload.head_size
    shapes = ((*queries, size), (*keys, size), (*keys, value_size), (*queries, value_size))
    return [
        Spec(shape, dtype) if shapes_only else rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes
    ]


def _stored_inputs(workload: Workload) -> list[np.ndarray]:
    path = workload.npz
    assert path is not None
    try:
        with np.load(path) as stored:
            arrays = {name: stored[name] for name in ("q", "k", "v", "dy") if name in stored}
            found = ", ".join(stored) or "nothing"
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise WorkloadError(f"{path} cannot be read as an .npz file: {error}") from None
    if missing := [name for name in "qkv" if name not in arrays]:
        raise WorkloadError(f"{path} has no {' or '.join(missing)}; it holds {found}")
    for name, array in arrays.items():
        if array.dtype == np.dtype("V2"):  # How NumPy saves bfloat16.
            arrays[name] = array = array.view(ml_dtypes.bfloat16)
        if array.ndim != 4 or array.size == 0:
            raise WorkloadError(f"{name} in {path} has shape {array.shape}; it must have four dimensions, none empty")
        if array.dtype.name not in (*FLOAT_TYPES, "float64") or not np.isfinite(array).all():
            raise WorkloadError(f"{name} in {path} must hold finite floats; its dtype is {array.dtype}")
    dtypes = sorted({array.dtype.name for array in arrays.values()})
    if workload.dtype is None and (len(dtypes) > 1 or dtypes[0] not in FLOAT_TYPES):
        raise WorkloadError(f"{path} holds {' and '.join(dtypes)}; choose one of {', '.join(FLOAT_TYPES)} with --dtype")

    q, k, v = (arrays[name] for name in "qkv")
    if workload.layout == "kernel":
        q, k, v = swapped(q), swapped(k), swapped(v) if workload.should_transpose_v else v
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]) or k.shape[:3] != v.shape[:3]:
        shapes = ", ".join(f"{name} {arrays[name].shape}" for name in "qkv")
        raise WorkloadError(
            f"the shapes in {path} ({shapes}) do not fit --layout {workload.layout}: 'kernel' is q (B, H, D, Sq), "
            "k (B, Hkv, D, Sk), v (B, Hkv, Sk, D), and 'bhsd' is (B, heads, S, D) for all"
        )
    o_shape = (*q.shape[:3], v.shape[3])
    dy = arrays["dy"] if "dy" in arrays else np.random.default_rng(workload.seed).standard_normal(o_shape)
    if dy.shape != o_shape:
        raise WorkloadError(f"dy in {path} has shape {dy.shape}; it must have that of o, {o_shape}")
    return [x.astype(workload.dtype or dtypes[0]) for x in (q, k, v, dy)]


def attention_call(workload: Workload, shapes_only: bool) -> AttentionCall:
    q, k, v, dy = _random_inputs(workload, shapes_only) if workload.npz is None else _stored_inputs(workload)
    if q.shape[1] % k.shape[1]:
        raise WorkloadError(
            f"there are {q.shape[1]} heads and {k.shape[1]} KV heads; heads must be a multiple of those"
        )
    options = AttentionOptions(
        scale=workload.scale,
        causal=workload.causal,
        window=(-1, -1) if workload.sliding_window is None else (workload.sliding_window - 1, 0),
        q_offset=workload.q_offset,
        softcap=workload.softcap,
        dropout_p=workload.dropout,
        seed=workload.seed,
    )
    names = ("seq_tile_size", "attn_core_tile_size", "use_dma_transpose", "should_transpose_v", "lse_dtype")
    config = FlashConfig(**{name: getattr(workload, name) for name in names if getattr(workload, name) is not None})
    return AttentionCall(q, k, v, dy, options, config, workload.mixed_precision)


def _describe(call: AttentionCall, workload: Workload) -> str:
    (batch, heads, q_len, size), (_, kv_heads, k_len, value_size) = call.q.shape, call.v.shape
    parts = [
        f"{call.q.dtype}, batch {batch}, {heads} heads on {kv_heads}, {q_len} x {k_len} tokens, head size {size}",
        f"value size {value_size}" if value_size != size else "",
        f"window {workload.sliding_window}" if workload.sliding_window else "causal" if workload.causal else "no mask",
        *(f"{name} {value}" for name in ("q_offset", "softcap", "dropout") if (value := getattr(workload, name))),
    ]
    return ", ".join(filter(None, parts))


def _forward_case(workload: Workload, shapes_only: bool) -> Case:
    call = attention_call(workload, shapes_only)
    flops = 2 * call.visible_pairs * (call.q.shape[3] + call.v.shape[3])
    return Case(_describe(call, workload), *call.forward(), call.judge_forward, flops, call.forward_dtype)


def _backward_case(workload: Workload, shapes_only: bool) -> Case:
    call = attention_call(workload, shapes_only)
    flops = 2 * call.visible_pairs * (3 * call.q.shape[3] + 2 * call.v.shape[3])
    with np.errstate(all="ignore"):  # The oracle makes o before the kernel has had its chance to refuse an option.
        arguments = call.backward()
    return Case(_describe(call, workload), *arguments, call.judge_backward, flops, str(call.q.dtype))


FLASH_FWD = Entry(flash_fwd, "Flash attention: o and lse from q, k and v.", _forward_case)
FLASH_ATTN_BWD = Entry(flash_attn_bwd, "Its gradients, recomputed from lse.", _backward_case)
