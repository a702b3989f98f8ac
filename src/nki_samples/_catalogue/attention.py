"""The catalogue's entries for flash attention."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from typing import Any, Literal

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


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    """q, k, v and, if it is there, dy. NumPy's own messages are about pickles, whatever is wrong with the file."""
    unreadable, advice = f"{path} cannot be read as an .npz file", "write it with np.savez(path, q=q, k=k, v=v)"
    arrays: dict[str, np.ndarray] = {}
    try:
        with path.open("rb") as file:
            if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
                raise WorkloadError(f"{unreadable}: it is an .npy file, which holds one array; {advice}")
        with zipfile.ZipFile(path) as archive:
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
            if missing := [name for name in "qkv" if name not in members]:
                raise WorkloadError(f"{path} has no {' or '.join(missing)}; it holds {', '.join(members) or 'nothing'}")
            for name in (name for name in ("q", "k", "v", "dy") if name in members):
                try:
                    with archive.open(members[name]) as member:
                        arrays[name] = np.lib.format.read_array(member)
                except (ValueError, EOFError):
                    raise WorkloadError(f"{name} in {path} is not a whole array of numbers; {advice}") from None
    except OSError as error:
        raise WorkloadError(f"{unreadable}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error):
        raise WorkloadError(f"{unreadable}: it is damaged, or in another format; {advice}") from None
    return arrays


def _first_not_finite(array: np.ndarray) -> tuple[int, ...] | None:
    finite = np.isfinite(array)
    return None if finite.all() else tuple(map(int, np.unravel_index(finite.argmin(), array.shape)))


def _stored_inputs(workload: Workload, needs_dy: bool) -> list[np.ndarray]:
    path = workload.npz
    assert path is not None
    arrays = _read_npz(path)
    for name, array in arrays.items():
        if array.dtype == np.dtype("V2"):  # How NumPy saves bfloat16.
            arrays[name] = array = array.view(ml_dtypes.bfloat16)
        if array.ndim != 4 or array.size == 0:
            raise WorkloadError(f"{name} in {path} has shape {array.shape}; it must have four dimensions, none empty")
        if array.dtype.name not in (*FLOAT_TYPES, "float64"):
            raise WorkloadError(f"{name} in {path} has dtype {array.dtype}; it must hold floats")
        if at := _first_not_finite(array):
            raise WorkloadError(f"{name} in {path} holds {array[at]} at {at}; every value must be finite")
    dtypes = sorted({array.dtype.name for array in arrays.values()})
    if workload.dtype is None and (len(dtypes) > 1 or dtypes[0] not in FLOAT_TYPES):
        raise WorkloadError(f"{path} holds {' and '.join(dtypes)}; choose one of {', '.join(FLOAT_TYPES)} with --dtype")
    dtype = workload.dtype or dtypes[0]
    for name, array in arrays.items():
        with np.errstate(over="ignore"):
            arrays[name] = array.astype(dtype, copy=False)
        if at := _first_not_finite(arrays[name]):
            raise WorkloadError(f"{name} in {path} holds {array[at]} at {at}, which is too large for --dtype {dtype}")

    q, k, v = (arrays[name] for name in "qkv")
    if workload.layout == "kernel":
        q, k, v = swapped(q), swapped(k), swapped(v) if workload.should_transpose_v else v
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]) or k.shape[:3] != v.shape[:3]:
        shapes = ", ".join(f"{name} {arrays[name].shape}" for name in "qkv")
        raise WorkloadError(
            f"the shapes in {path} ({shapes}) do not fit --layout {workload.layout}: 'kernel' is q (B, H, D, Sq), "
            "k (B, Hkv, D, Sk) and v (B, Hkv, Sk, Dv), or with --should-transpose-v (B, Hkv, Dv, Sk); "
            "'bhsd' is (B, heads, S, D) for all"
        )
    o_shape = (*q.shape[:3], v.shape[3])
    dy = arrays.get("dy")
    if dy is None:
        dy = np.random.default_rng(workload.seed).standard_normal(o_shape) if needs_dy else np.zeros(o_shape, dtype)
    if dy.shape != o_shape:
        raise WorkloadError(f"dy in {path} has shape {dy.shape}; it must have that of o, {o_shape}")
    return [x.astype(dtype) for x in (q, k, v, dy)]


def attention_call(
    workload: Workload, shapes_only: bool, only: Literal["forward", "backward"] | None = None
) -> AttentionCall:
    """With `only`, the fields of the workload that matter to the other pass alone are left unread."""
    if workload.npz is None:
        q, k, v, dy = _random_inputs(workload, shapes_only)
    else:
        q, k, v, dy = _stored_inputs(workload, needs_dy=only != "forward")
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
        seed=workload.seed if workload.dropout else 0,
    )
    names = ["seq_tile_size", "attn_core_tile_size", "use_dma_transpose"]
    if only != "backward":
        names += ["should_transpose_v", "lse_dtype"]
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
    call = attention_call(workload, shapes_only, only="forward")
    flops = 2 * call.visible_pairs * (call.q.shape[3] + call.v.shape[3])
    return Case(_describe(call, workload), *call.forward(), call.judge_forward, flops, call.forward_dtype)


def _backward_case(workload: Workload, shapes_only: bool) -> Case:
    call = attention_call(workload, shapes_only, only="backward")
    flops = 2 * call.visible_pairs * (3 * call.q.shape[3] + 2 * call.v.shape[3])
    with np.errstate(all="ignore"):  # The oracle makes o before the kernel has had its chance to refuse an option.
        arguments = call.backward()
    return Case(_describe(call, workload), *arguments, call.judge_backward, flops, str(call.q.dtype))


FLASH_FWD = Entry(flash_fwd, "Flash attention: o and lse from q, k and v.", _forward_case)
FLASH_ATTN_BWD = Entry(flash_attn_bwd, "Its gradients, recomputed from lse.", _backward_case)
