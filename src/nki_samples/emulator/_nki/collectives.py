"""`nki.collectives`. The names import, so that a module that mentions them loads; the emulator has one device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from .._errors import not_emulated
from .language import NKIObject

__all__ = ["ReplicaGroup"]


class ReplicaGroup(NKIObject):
    """Lists of the ranks that take part in a collective together."""

    value: Any


def _collective(name: str) -> Callable[..., NoReturn]:
    def call(*args: Any, **kwargs: Any) -> NoReturn:
        raise not_emulated(f"nki.collectives.{name}, which needs several devices,")

    call.__name__ = call.__qualname__ = name
    return call


TABLED = {
    name: _collective(name)
    for name in (
        "all_gather", "all_gather_v", "all_reduce", "all_to_all", "all_to_all_v", "collective_permute",
        "collective_permute_implicit", "collective_permute_implicit_current_processing_rank_id",
        "collective_permute_implicit_reduce", "rank_id", "reduce_scatter",
    )
}  # fmt: skip
