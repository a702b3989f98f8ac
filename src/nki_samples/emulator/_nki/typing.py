"""`nki.typing`, which the reference does not list but some of AWS's kernels import."""

from __future__ import annotations

from typing import Any

__all__ = ["tensor"]


class tensor:
    """An annotation for a tensor, bare or with a shape: `tensor[128, 512]`."""

    def __class_getitem__(cls, shape: Any) -> type[tensor]:
        return cls
