"""The formula of each kernel in NumPy, and the criterion by which a kernel is held to it."""

from .accuracy import Verdict, assert_accurate, judge

__all__ = ["Verdict", "assert_accurate", "judge"]
