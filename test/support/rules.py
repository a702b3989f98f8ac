"""Kernels that break one rule of the emulator, each next to the nearest kernel that keeps it."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

import nki.isa as nisa
import nki.language as nl
import pytest

from nki_samples import emulator

CHIPS = ("trn1", "trn2", "trn3")
TRN1, BEFORE_TRN3, FROM_TRN2 = CHIPS[:1], CHIPS[:2], CHIPS[1:]


def fresh(*shape, dtype=nl.float32, buffer=nl.sbuf, address=None):
    return nl.ndarray(shape, dtype=dtype, buffer=buffer, address=address)


def psum(*shape, dtype=nl.float32, address=None):
    return fresh(*shape, dtype=dtype, buffer=nl.psum, address=address)


def hbm(*shape, dtype=nl.float32):
    return fresh(*shape, dtype=dtype, buffer=nl.shared_hbm)


def filled(*shape, value=1, dtype=nl.float32, buffer=nl.sbuf, address=None):
    """A tensor in any memory that holds `value`."""
    if buffer is nl.shared_hbm:
        return stored(filled(*shape, value=value, dtype=dtype))
    tile = fresh(*shape, dtype=dtype, buffer=buffer, address=address)
    nisa.memset(dst=tile, value=value)
    return tile


def loaded(tensor):
    tile = fresh(*tensor.shape, dtype=tensor.dtype)
    nisa.dma_copy(dst=tile, src=tensor)
    return tile


def stored(tile):
    if tile.buffer is nl.psum:
        in_psum, tile = tile, fresh(*tile.shape, dtype=tile.dtype)
        nisa.tensor_copy(dst=tile, src=in_psum)
    out = hbm(*tile.shape, dtype=tile.dtype)
    nisa.dma_copy(dst=out, src=tile)
    return out


def hazards_of(launch, *args):
    """The result of a launch, and the messages of its hazards."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = launch(*args)
    return result, [str(warning.message) for warning in caught if warning.category is emulator.KernelHazard]


@dataclass
class Breach:
    """A kernel of one argument, which breaks `rule` on the chips `on` when given `broken`."""

    kernel: Any
    is_error: bool
    rule: str
    says: str
    broken: Any
    legal: Any
    on: tuple[str, ...] = CHIPS
    among: tuple[str, ...] = CHIPS
    """The chips that have the instructions. On those that are not in `on`, the broken form must pass."""
    lnc: int = 1
    needs_values: bool = False
    """A profile, which does no arithmetic, cannot find it."""

    def check(self, target):
        strict = emulator.simulate(self.kernel, target, self.lnc, strict=True)
        strict(self.legal)
        if target not in self.on:
            strict(self.broken)
            return
        message = rf"^\S*(test_\w+|rules)\.py:\d+: .*{self.says}.*\[{self.rule}\]$"
        with pytest.raises(emulator.KernelError, match=message):
            strict(self.broken)
        for launcher in (emulator.simulate,) if self.needs_values else (emulator.simulate, emulator.profile):
            launch = launcher(self.kernel, target, self.lnc)
            if self.is_error:
                with pytest.raises(emulator.KernelError, match=message):
                    hazards_of(launch, self.broken)
            else:
                assert any(re.search(message, hazard) for hazard in hazards_of(launch, self.broken)[1])


class Breaches:
    """The kernels of one test module, collected by the decorators `error` and `hazard`."""

    def __init__(self):
        self._all = []

    def error(self, *args, **options):
        return self._collector(True, args, options)

    def hazard(self, *args, **options):
        return self._collector(False, args, options)

    def _collector(self, is_error, args, options):
        def collect(kernel):
            self._all.append(Breach(kernel, is_error, *args, **options))
            return kernel

        return collect

    def each(self):
        """Parametrises a test by `breach` and `target`."""
        cases = [
            pytest.param(breach, target, id=f"{breach.rule}-{breach.kernel.__name__}-{target}")
            for breach in self._all
            for target in breach.among
        ]
        return pytest.mark.parametrize(("breach", "target"), cases)
