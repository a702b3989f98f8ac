"""A stand-in for torch-neuronx, with the demands that `wrap_nki` and `nki_op` are known to make."""

import dataclasses
import inspect

import torch
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily

operators = {}
"""The functions under `nki_op`, by name."""


class _Caller:
    def __init__(self, kernel, grid=()):
        self.kernel, self.grid = kernel, grid

    def __getitem__(self, cores):
        return _Caller(self.kernel, (int(cores),))

    def __call__(self, *args, **kwargs):
        arguments = inspect.signature(self.kernel.func).bind(*args, **kwargs).arguments
        constants = [value for value in arguments.values() if not isinstance(value, torch.Tensor)]
        assert " at 0x" not in str(constants), "compiled kernels are found again by the printed form of the constants"
        if not any(map(is_fake, arguments.values())):
            return self.kernel[self.grid[0]](**arguments)
        with unset_fake_temporarily():  # Tracing needs only the results' shapes.
            zeros = {name: torch.zeros(x.shape, dtype=x.dtype) for name, x in arguments.items() if is_fake(x)}
            results = self.kernel[self.grid[0]](**arguments | zeros)
        return tuple(torch.empty(result.shape, dtype=result.dtype) for result in results)


def wrap_nki(kernel):
    assert dataclasses.is_dataclass(kernel) and inspect.isfunction(kernel.func), "wrap_nki takes what nki.jit returns"
    return _Caller(kernel)


def nki_op(name, fn=None, mutates_args=()):
    def define(function):
        operators[name] = function
        op = torch.library.custom_op(name, function, mutates_args=mutates_args)
        op.register_fake(function)
        return op

    return define if fn is None else define(fn)
