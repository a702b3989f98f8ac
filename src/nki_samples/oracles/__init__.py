"""The formula of each kernel in NumPy, and the criterion by which a kernel is held to it."""

from .accuracy import Verdict, assert_accurate, judge
from .attention import AttentionOptions, attention, attention_gradients, lse_from_tiles, lse_to_tiles
from .decode import decode_attention
from .dropout import dropout_keep

__all__ = [
    "AttentionOptions", "Verdict", "assert_accurate", "attention", "attention_gradients", "decode_attention",
    "dropout_keep", "judge", "lse_from_tiles", "lse_to_tiles",
]  # fmt: skip
