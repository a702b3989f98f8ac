import os
from types import SimpleNamespace

from .. import Kernel


class ParserFrontend:
    def compile(self, context, kernel, *, inputs, target, lnc, artifacts_dir):
        assert context.open and isinstance(kernel, Kernel)
        if os.environ.get("STAND_IN_FAULT") == "refuse":
            raise RuntimeError("error NCC_STAND_IN: the kernel was refused")
        return SimpleNamespace(context=context, kernel=kernel, inputs=inputs, target=target, lnc=lnc)
