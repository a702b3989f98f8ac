"""A command's --help."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand


class PlainHelpCommand(TyperCommand):
    """Lists the options in two columns, by group. Typer's own tables cut long flags short to fit the terminal."""

    def format_help(self, ctx: Any, formatter: Any) -> None:  # Their classes depend on Typer's version.
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        groups: dict[str, list[tuple[str, str]]] = defaultdict(list, Arguments=[], Options=[])
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                kind = "Arguments" if parameter.param_type_name == "argument" else "Options"
                groups[getattr(parameter, "rich_help_panel", None) or kind].append(record)
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
