"""The formula of each kernel in NumPy, and the criterion by which a kernel is held to it."""

from .accuracy import Verdict, assert_accurate, judge
from .attention import AttentionOptions, attention, attention_gradients, lse_from_tiles, lse_to_tiles
from .decode import decode_attention
from .dropout import dropout_keep
from .matrices import add, average_pool, matmul
from .rotary import llama4_rope, mrope, rope
from .rows import (
    cross_entropy,
    cross_entropy_gradient,
    kl_div,
    kl_div_gradient,
    layer_norm,
    layer_norm_gradients,
    rms_norm,
    rms_norm_gradients,
    softmax,
    softmax_gradient,
)
from .scan import selective_scan

__all__ = [
    "AttentionOptions", "Verdict", "add", "assert_accurate", "attention", "attention_gradients", "average_pool",
    "cross_entropy", "cross_entropy_gradient", "decode_attention", "dropout_keep", "judge", "kl_div", "kl_div_gradient",
    "layer_norm", "layer_norm_gradients", "llama4_rope", "lse_from_tiles", "lse_to_tiles", "matmul", "mrope",
    "rms_norm", "rms_norm_gradients", "rope", "selective_scan", "softmax", "softmax_gradient",
]  # fmt: skip
