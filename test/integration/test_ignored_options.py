"""An option that has no effect draws a note on stderr, and changes nothing else."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from nki_samples.cli import _compile, app

from support.attention import normal


def run(line):
    result = CliRunner().invoke(app, [*line.split(), "--json"])
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    if "options" in report:  # bench repeats what it was given.
        del report["options"]
    return report, [line for line in result.stderr.splitlines() if line.startswith("note: ")]


@pytest.mark.parametrize("command", ["check", "profile", "bench", "bench --tune", "compile"])
def test_every_command_names_them(monkeypatch, command):
    monkeypatch.setattr(_compile, "require_sdk", lambda: None)
    monkeypatch.setattr(_compile, "_compile", lambda *_: {"passed": True})
    report, notes = run(f"{command} flash_fwd --seq 20 --width 7 --page-size 3")
    assert notes == ["note: --page-size, --width have no effect on flash_fwd in this call"]
    assert run(f"{command} flash_fwd --seq 20") == (report, [])


@pytest.mark.parametrize(
    ("call", "ignored"),
    [
        ("flash_fwd --seq 20 --width 4096", "--width has"),
        ("softmax_fwd --rows 4 --width 8 --no-causal", "--no-causal has"),
        ("softmax_fwd --rows 4 --width 8 --seq 9", "--seq has"),
        ("flash_decode --seq 20 --kv-seq 30", "--seq has"),
        ("flash_fwd --seq 20 --layout bhsd", "--layout has"),
        ("flash_attn_bwd --seq 20 --lse-dtype float16 --should-transpose-v", "--should-transpose-v, --lse-dtype have"),
    ],
)
def test_what_counts_as_ignored(call, ignored):
    assert run(f"profile {call}")[1] == [f"note: {ignored} no effect on {call.split()[0]} in this call"]


def test_each_kernel_has_its_own_note(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", **{name: normal((1, 1, 8, 8)) for name in "qkv"})
    _, notes = run("check flash_fwd flash_attn_bwd --npz a.npz --seq 999 --heads 7 --seed 3 --no-causal")
    assert notes == [  # The backward pass draws its dy from the seed.
        "note: --seed, --heads, --seq have no effect on flash_fwd with --npz, whose arrays set the shape",
        "note: --heads, --seq have no effect on flash_attn_bwd with --npz, whose arrays set the shape",
    ]
