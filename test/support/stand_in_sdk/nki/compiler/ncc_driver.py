import copy
import os
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from .. import _device


@dataclass(frozen=True)
class CompileOptions:
    target: str
    lnc: int
    output_path: str
    artifacts_dir: str
    optimised: bool = True

    def disable_backend_optimizations(self):
        return replace(self, optimised=False)


class CompiledKernel:
    """Its NEFF holds the inputs that it expects and the outputs that follow from them, for the stand-in tools."""

    @classmethod
    def from_frontend(cls, parsed, options):
        assert parsed.context.open and not options.optimised
        assert (parsed.target, parsed.lnc) == (options.target, options.lnc)
        assert not os.listdir(options.artifacts_dir), "error NCC_IDRV077: the artifacts folder is not empty"
        self, inputs = cls(), copy.deepcopy(parsed.inputs)
        self.context, self.neff_path, self.calls = parsed.context, options.output_path, 0
        self.inputs = {name: value.tobytes() for name, value in inputs.items() if isinstance(value, np.ndarray)}
        results = _device.execute("compile", parsed.kernel, (), inputs, options.target, options.lnc)
        results = results if isinstance(results, tuple) else (results,)
        self.outputs = {f"output_{number}": result for number, result in enumerate(results)}
        saved = {name: result.tobytes() for name, result in self.outputs.items()}
        if os.environ.get("STAND_IN_FAULT") != "no-neff":
            Path(self.neff_path).write_bytes(
                pickle.dumps({"inputs": self.inputs, "outputs": saved, "lnc": options.lnc})
            )
        return self

    def benchmark(self, warmup, iterations, **tensors):
        """Its n-th call takes 10 n microseconds."""
        assert self.context.open and {name: value.tobytes() for name, value in tensors.items()} == self.inputs
        _device.claim()
        _device.log("benchmark", warmup=warmup, iterations=iterations)
        self.calls += 1
        latency = 0.0 if os.environ.get("STAND_IN_FAULT") == "no-time" else self.calls * 1e-5
        return SimpleNamespace(latency=latency, outputs=dict(reversed(self.outputs.items())))
