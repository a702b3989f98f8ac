"""Flash attention. Start reading at forward.py; docs/attention.md has the options and the limits."""

from .backward import flash_attn_bwd
from .config import FlashConfig
from .decode import flash_decode
from .forward import flash_fwd

__all__ = ["FlashConfig", "flash_attn_bwd", "flash_decode", "flash_fwd"]
