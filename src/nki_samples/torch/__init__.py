"""The kernels as differentiable PyTorch operators. See docs/pytorch.md."""

__all__: list[str] = []
