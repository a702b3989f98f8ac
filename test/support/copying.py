"""Running `nki-samples copy`, and importing what it wrote."""

import importlib.util
import sys

from typer.testing import CliRunner

from nki_samples.cli import app


def copy(*args, status=0):
    done = CliRunner().invoke(app, ["copy", *map(str, args)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def load(path, monkeypatch):
    """The file as a top-level module, until the test ends."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)
    return module
