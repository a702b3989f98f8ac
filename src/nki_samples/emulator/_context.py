"""The core whose kernel is running on this thread."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from ._errors import refusal

if TYPE_CHECKING:
    from ._core import Core

running_core: ContextVar[Core | None] = ContextVar("running_core", default=None)


def current_core() -> Core:
    core = running_core.get()
    if core is None:
        raise refusal("P19", "this works only inside a kernel; decorate the entry point with @nki.jit and call that")
    return core
