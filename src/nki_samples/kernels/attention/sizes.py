"""The sizes of an attention problem, and the checks on the tensors that give them."""

from dataclasses import dataclass

import nki.language as nl

from ..tiles import TILE, ceil_div, is_float, require_tensor

MAX_HEAD_SIZE = 256


@dataclass
class Sizes(nl.NKIObject):
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    k_len: int
    head_size: int
    value_size: int

    def lse_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, TILE, ceil_div(self.q_len, TILE)


def is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return is_int(value) or isinstance(value, float)


def check_flag(name: str, value: bool) -> None:
    assert isinstance(value, bool) or (is_int(value) and value in (0, 1)), (
        f"{name} is {value}; it must be True or False"
    )


def check_tensor(name: str, tensor: nl.NkiTensor, shape: tuple[int, ...], layout: str) -> None:
    require_tensor(name, tensor, layout)
    assert tuple(tensor.shape) == shape, f"{name} has shape {tensor.shape}; it must be {layout} = {shape}"


def check_float(name: str, tensor: nl.NkiTensor) -> None:
    assert is_float(tensor.dtype), f"{name} has dtype {tensor.dtype}; it must be bfloat16, float16 or float32"


def check_dtype_of_q(name: str, tensor: nl.NkiTensor, q: nl.NkiTensor) -> None:
    assert tensor.dtype == q.dtype, f"{name} has dtype {tensor.dtype}; it must have the dtype of q, {q.dtype}"


def check_rank_4(name: str, tensor: nl.NkiTensor, layout: str) -> None:
    require_tensor(name, tensor, layout)
    assert len(tensor.shape) == 4, f"{name} has shape {tensor.shape}; it must have the four dimensions {layout}"


def checked_sizes(q: nl.NkiTensor, k: nl.NkiTensor, v: nl.NkiTensor, v_transposed: bool, suffix: str = "") -> Sizes:
    """`suffix` completes the arguments' names in messages."""
    v_layout = "(B, Hkv, Dv, Sk)" if v_transposed else "(B, Hkv, Sk, Dv)"
    check_rank_4(f"q{suffix}", q, "(B, H, D, Sq)")
    check_rank_4(f"k{suffix}", k, "(B, Hkv, D, Sk)")
    check_rank_4(f"v{suffix}", v, v_layout)
    batch, heads, head_size, q_len = q.shape
    kv_heads, k_len = k.shape[1], k.shape[3]
    value_size = v.shape[2] if v_transposed else v.shape[3]

    assert head_size <= MAX_HEAD_SIZE, (
        f"q{suffix} has shape {q.shape}, so the head size D of (B, H, D, Sq) is {head_size}; "
        f"it must be at most {MAX_HEAD_SIZE}"
    )
    check_tensor(f"k{suffix}", k, (batch, kv_heads, head_size, k_len), "(B, Hkv, D, Sk)")
    v_shape = (batch, kv_heads, value_size, k_len) if v_transposed else (batch, kv_heads, k_len, value_size)
    check_tensor(f"v{suffix}", v, v_shape, v_layout)
    assert value_size <= MAX_HEAD_SIZE, (
        f"v{suffix} has shape {v.shape}, so the value size Dv of {v_layout} is {value_size}; "
        f"it must be at most {MAX_HEAD_SIZE}"
    )
    assert heads % kv_heads == 0, (
        f"q{suffix} has {heads} heads and k{suffix} has {kv_heads}; the query heads must be a multiple of the KV heads"
    )
    check_float(f"q{suffix}", q)
    check_dtype_of_q(f"k{suffix}", k, q)
    check_dtype_of_q(f"v{suffix}", v, q)
    return Sizes(batch, heads, kv_heads, q_len, k_len, head_size, value_size)
