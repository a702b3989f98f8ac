"""The kernels as differentiable PyTorch operators. See docs/pytorch.md."""

from ._attention import scaled_dot_product_attention
from ._context_parallel import context_parallel_attention, gather_sequence, shard_sequence
from ._transformers import register

__all__ = [
    "context_parallel_attention",
    "gather_sequence",
    "register",
    "scaled_dot_product_attention",
    "shard_sequence",
]
