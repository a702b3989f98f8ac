"""The ways to launch a kernel on the emulator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ._core import NeedsValues
from ._errors import NotEmulatedError
from ._hardware import find_chip, find_cores
from ._launch import Launch
from ._nki import Kernel
from ._profile import Profile

_recorders: ContextVar[tuple[list[Profile], ...]] = ContextVar("recorders", default=())


class _Launcher:
    """A kernel bound to a chip and a number of cores."""

    def __init__(self, kernel: Callable[..., Any], target: str | None, lnc: int | None, strict: bool) -> None:
        if not callable(kernel):
            raise TypeError(f"kernel is {kernel!r}; pass a function, usually one under @nki.jit")
        self.function, in_brackets = (kernel.func, kernel.lnc) if isinstance(kernel, Kernel) else (kernel, None)
        if None not in (lnc, in_brackets) and lnc != in_brackets:
            raise ValueError(f"lnc is {lnc}, but the kernel's brackets ask for {in_brackets} cores; give one of them")
        self.chip, self.lnc, self.strict = find_chip(target), find_cores(in_brackets or lnc), strict
        self.has_grid = in_brackets is not None or self.lnc > 1

    def new_launch(self, arithmetic: bool) -> Launch:
        return Launch(self.chip, self.lnc, self.has_grid, self.strict, arithmetic)

    def recorded(self, launch: Launch) -> Profile:
        traces = [core.trace for core in launch.cores]
        result = Profile(self.function.__name__, self.chip, traces, launch.sbuf_peak_bytes)
        for profiles in _recorders.get():
            profiles.append(result)
        return result


def simulate(
    kernel: Callable[..., Any],
    target: str | None = None,
    lnc: int | None = None,
    strict: bool = False,
    device: str = "cpu",
) -> Callable[..., Any]:
    """A function that runs `kernel` on arrays and returns arrays, with the chip's roundings and its rules checked.

    Args:
        target: "trn1", "trn2" or "trn3". By default NEURON_PLATFORM_TARGET_OVERRIDE, else trn2.
        lnc: 1 or 2 cores. By default the kernel's brackets, else NEURON_LOGICAL_NC_CONFIG, else 1.
        strict: raise KernelError where a KernelHazard would be warned.
        device: where the arithmetic runs.
    """
    if device != "cpu":
        raise NotEmulatedError(f"device is {device!r}, but the emulator runs only on 'cpu'")
    launcher = _Launcher(kernel, target, lnc, strict)

    def run(*args: Any, **kwargs: Any) -> Any:
        launch = launcher.new_launch(arithmetic=True)
        results = launch.run(launcher.function, args, kwargs, deliver=True)
        if _recorders.get():
            launcher.recorded(launch)
        return results

    return run


def profile(
    kernel: Callable[..., Any], target: str | None = None, lnc: int | None = None, strict: bool = False
) -> Callable[..., Profile]:
    """A function that traces `kernel` without its arithmetic and returns the modelled cost as a Profile.

    A `Spec` may stand for any array whose values decide no run-time loop. The options are those of `simulate`.
    """
    launcher = _Launcher(kernel, target, lnc, strict)

    def run(*args: Any, **kwargs: Any) -> Profile:
        launch = launcher.new_launch(arithmetic=False)
        try:
            launch.run(launcher.function, args, kwargs, deliver=False)
        except NeedsValues:
            launch = launcher.new_launch(arithmetic=True)
            launch.run(launcher.function, args, kwargs, deliver=False)
        return launcher.recorded(launch)

    return run


@contextmanager
def record() -> Iterator[list[Profile]]:
    """A list that gains one Profile for each launch that this thread makes in the block."""
    profiles: list[Profile] = []
    token = _recorders.set((*_recorders.get(), profiles))
    try:
        yield profiles
    finally:
        _recorders.reset(token)
