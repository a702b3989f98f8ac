"""`nki-samples list`."""

from __future__ import annotations

import json

import typer

from .._catalogue import CATALOGUE
from ._options import Json


def list_kernels(as_json: Json = False) -> None:
    """Name the kernels."""
    if as_json:
        entries = CATALOGUE.values()
        rows = [
            {"name": entry.name, "module": entry.kernel.func.__module__, "summary": entry.summary} for entry in entries
        ]
        typer.echo(json.dumps(rows, indent=2))
        return
    width = max(map(len, CATALOGUE))
    for name, entry in CATALOGUE.items():
        typer.echo(f"{name:{width}}  {entry.summary}")
