"""Compares a layer's operator with the function that it replaces, in results and gradients."""

import torch


def results(function, args, differentiable, double=False):
    """The outputs, then the gradient of each of the first `differentiable` arguments that is a tensor."""
    args = [x.double() if double and torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    args = [
        x.detach().requires_grad_() if at < differentiable and torch.is_tensor(x) else x for at, x in enumerate(args)
    ]
    outputs = function(*args)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(y.shape, generator=generator).bfloat16().to(y.dtype) for y in outputs]
    leaves = [x for x in args[:differentiable] if torch.is_tensor(x)]
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]


def assert_replaces(ours, theirs, *args, differentiable=1, same_dtypes=True):
    """Against theirs in float64, ours may err twice as much as theirs, plus a rounding of the largest element."""
    actual, plain = (results(function, args, differentiable) for function in (ours, theirs))
    for got, usual, exact in zip(actual, plain, results(theirs, args, differentiable, double=True), strict=True):
        assert got.shape == usual.shape and (got.dtype == usual.dtype or not same_dtypes)
        if got.numel():
            rounding = max(torch.finfo(got.dtype).eps, 2**-21) * exact.abs().max()
            assert (got - exact).abs().max() <= 2 * (usual - exact).abs().max() + rounding
