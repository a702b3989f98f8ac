"""NKI kernels for AWS Trainium, and an emulator that runs them anywhere."""

from . import emulator

emulator.install()

__all__ = ["emulator"]
