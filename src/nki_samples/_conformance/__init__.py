"""Runs AWS's published kernels, unchanged, against oracles of ours. See docs/conformance.md."""

from ._case import Case, Outcome, run_case
from ._checkout import Checkout, CheckoutError, library_checkout, sdk_checkout
from ._library import LIBRARY_CASES
from ._sdk import SDK_CASES

__all__ = [
    "LIBRARY_CASES", "SDK_CASES", "Case", "Checkout", "CheckoutError", "Outcome", "library_checkout", "run_case",
    "sdk_checkout",
]  # fmt: skip
