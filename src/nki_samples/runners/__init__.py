"""Runs, times and compiles kernels. The only code that calls the SDK's compiler and runtime. See docs/devices.md."""

from ._legacy import baremetal, benchmark, simulate_kernel
from ._machine import DeviceError

__all__ = ["DeviceError", "baremetal", "benchmark", "simulate_kernel"]
