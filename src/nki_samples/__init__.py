"""NKI kernels for AWS Trainium, and an emulator that runs them anywhere."""

from . import emulator
from .runners import baremetal, benchmark, simulate_kernel

emulator.install()

__all__ = ["baremetal", "benchmark", "emulator", "simulate_kernel"]
