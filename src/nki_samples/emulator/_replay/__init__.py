"""Runs a kernel's instruction stream on a GPU. It knows instructions' arithmetic only through their `compute`.

    _recording, _templates, _symbols    trace the kernel, and write each instruction down as a program (_program)
    _renaming, _writers                 rename reused buffers, and find what each step waits for (_steps)
    _fusion, _waves                     join producers with consumers, and batch what is independent (_plan)
    _triton_source, _torch_batch        run a batch as one generated kernel, or else with PyTorch's operations
    _replayer, _launching               capture all of it as a CUDA graph, and keep that for the next call

PyTorch is imported only when a device is asked for.
"""

from __future__ import annotations

import re
from typing import Any

from .._errors import NotEmulatedError


def find_device(name: Any) -> Any:
    """The `torch.device` of that name, which must be a GPU of this machine."""
    if not re.fullmatch(r"cuda(:\d+)?", str(name)):
        raise NotEmulatedError(f"device is {name!r}, but the emulator runs only on 'cpu', 'cuda' or 'cuda:N'")
    try:
        import torch
    except ImportError as error:
        raise NotEmulatedError(
            f"device '{name}' needs PyTorch, which does not import ({error}); install nki-samples[torch]"
        ) from error
    if not torch.cuda.is_available():
        why = "finds none" if torch.version.cuda else "is a build without CUDA"
        raise NotEmulatedError(f"device '{name}' needs an NVIDIA GPU, and PyTorch {torch.__version__} {why}")
    device = torch.device(name)
    if (device.index or 0) >= torch.cuda.device_count():
        raise NotEmulatedError(f"there is no GPU {name}; PyTorch finds {torch.cuda.device_count()}, numbered from 0")
    return device
