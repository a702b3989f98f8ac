"""`--help` on a narrow terminal."""

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from nki_samples.cli import app

COMMANDS = get_command(app).commands


@pytest.mark.parametrize("columns", [60, 80])
@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_shown_whole(name, columns):
    result = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": str(columns)}, terminal_width=columns)
    assert result.exit_code == 0
    assert "…" not in result.stdout
    options = [each for each in COMMANDS[name].params if each.param_type_name == "option"]
    assert {flag for each in options for flag in each.opts + each.secondary_opts} <= set(result.stdout.split())
