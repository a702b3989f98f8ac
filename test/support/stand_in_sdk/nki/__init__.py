"""A stand-in for the Neuron SDK: the calls that nki_samples makes, with the demands that the SDK is known to make.

Its instructions cannot run, and its objects differ from the emulator's. Its "device" gets its numbers from the
emulator. Each call is logged to STAND_IN_LOG, and STAND_IN_FAULT makes a part of it misbehave.
"""

import os
from dataclasses import dataclass, replace

from . import _device, isa, language

__all__ = ["Kernel", "isa", "jit", "language", "simulate"]
__version__ = "0.6.0+stand.in"


@dataclass(frozen=True)
class Kernel:
    func: object
    lnc: int = 1

    def __getitem__(self, lnc):
        assert lnc in (1, 2), f"the brackets take a core count, not {lnc}"
        return replace(self, lnc=lnc)

    def __call__(self, *args, **kwargs):
        if os.environ.get("NKI_SIMULATOR") == "1":
            return simulate(self)(*args, **kwargs)
        assert str(self.lnc) == os.environ.get("NEURON_LOGICAL_NC_CONFIG", "2"), "the runtime has another core count"
        _device.claim()
        return _device.execute("launch", self, args, kwargs)


def jit(fn=None, **options):
    return jit if fn is None else Kernel(fn)


def simulate(kernel):
    return lambda *args, **kwargs: _device.execute("simulate", kernel, args, kwargs)
