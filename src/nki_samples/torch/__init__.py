"""The kernels as differentiable PyTorch operators. See docs/pytorch.md."""

from ._attention import scaled_dot_product_attention
from ._context_parallel import context_parallel_attention, gather_sequence, shard_sequence
from ._decode import flash_decode
from ._losses import cross_entropy, kl_div
from ._norms import layer_norm, rms_norm
from ._patch import patch_model
from ._rope import apply_llama4_rotary_emb, apply_multimodal_rotary_pos_emb, apply_rotary_pos_emb
from ._softmax import softmax
from ._transformers import register

__all__ = [
    "apply_llama4_rotary_emb",
    "apply_multimodal_rotary_pos_emb",
    "apply_rotary_pos_emb",
    "context_parallel_attention",
    "cross_entropy",
    "flash_decode",
    "gather_sequence",
    "kl_div",
    "layer_norm",
    "patch_model",
    "register",
    "rms_norm",
    "scaled_dot_product_attention",
    "shard_sequence",
    "softmax",
]
