"""The `nki-samples` command. Exit status 0 is a pass, 1 a failed check and 2 a wrong call."""

import typer

from ._check import check
from ._lint import lint
from ._list import list_kernels

__all__ = ["main"]

app = typer.Typer(
    help="NKI kernels for AWS Trainium, and an emulator that runs, checks and times them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("list")(list_kernels)
app.command()(check)
app.command()(lint)


def main() -> None:
    app(prog_name="nki-samples")
