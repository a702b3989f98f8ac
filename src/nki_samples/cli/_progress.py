"""Shows on stderr that a long run is moving."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_FRAMES = 0.2


@contextmanager
def progress(doing: str, done: Callable[[], float] | None = None) -> Iterator[None]:
    """While the block runs, a spinner on a terminal, and elsewhere a line every few seconds.

    `done` returns the share of the work that is finished.
    """
    console, started, finished = Console(stderr=True), time.monotonic(), threading.Event()

    def message() -> str:
        share = "" if done is None else f"{done():.0%}, "
        return f"{doing} ({share}{time.monotonic() - started:.0f} s)"

    def show() -> None:
        if not console.is_terminal:
            while not finished.wait(_SECONDS_BETWEEN_LINES):
                print(message(), file=sys.stderr, flush=True)
            return
        with console.status(message()) as status:
            while not finished.wait(_SECONDS_BETWEEN_FRAMES):
                status.update(message())

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
