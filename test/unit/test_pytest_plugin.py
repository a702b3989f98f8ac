"""The plugin in a user's own suite, and the option that moves our kernel tests to another back end."""

import shutil
from pathlib import Path

import pytest

from support.sdk import DOUBLE, Machine

TARGETS = """
    import pytest

    @pytest.mark.parametrize("target, lnc", [("trn1", 1), ("trn2", 1), ("trn2", 2)])
    def test_double(launch, target, lnc):
        assert launch(double, target, lnc)(x).sum() == 30

    def test_no_kernel():
        raise AssertionError("this needs no back end, and should have been left out")
"""


def test_it_is_inert_until_asked_for(tmp_path):
    machine = Machine(tmp_path)
    test = """
        import importlib.util, sys

        def test_nothing_is_loaded(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("nki_samples_pytest")
            assert not {"nki", "nki_samples", "numpy"} & set(sys.modules)
            assert importlib.util.find_spec("nki") is None
    """
    # A user's own options of the obvious names must not clash with ours.
    machine.write(
        "conftest.py",
        """
        def pytest_addoption(parser):
            for name in ("--simulation-only", "--target", "--backend", "--lnc"):
                parser.addoption(name)
        """,
    )
    assert "1 passed" in machine.pytest(machine.write("test_user.py", test))


def test_an_option_gives_a_suite_the_emulator_and_the_criterion(tmp_path):
    machine = Machine(tmp_path, "placeholder")
    machine.write("conftest.py", "import nki.isa")
    test = """
        import pytest
        from nki_samples import emulator

        def test_double(nki_launch, nki_assert_accurate):
            with emulator.record() as profiles:
                nki_assert_accurate(double(x), 2.0 * x)
                result = nki_launch(double)(x)
            assert [(profile.target, profile.lnc) for profile in profiles] == [("trn3", 2)] * 2
            with pytest.raises(AssertionError, match="elements are off"):
                nki_assert_accurate(result, 2.001 * x)
    """
    machine.write("test_user.py", DOUBLE, test)
    assert "1 passed" in machine.pytest("--nki-target", "trn3", "--nki-lnc", "2")


@pytest.mark.slow
def test_strict_fails_a_hazard_in_a_direct_call(tmp_path):
    machine = Machine(tmp_path)
    machine.write("test_user.py", DOUBLE, "def test_nested():\n    nki.jit(lambda x: double(x))(x)")
    assert "1 passed, 1 warning" in machine.pytest("--nki-backend=emulator")
    assert "KernelHazard" in machine.pytest("--nki-strict", status=1)


def our_suite(machine):
    shutil.copy(Path(__file__).parents[1] / "conftest.py", machine.folder)
    machine.write("test_ours.py", DOUBLE, TARGETS)
    return machine


@pytest.mark.parametrize(
    ("options", "summary", "reason", "launches"),
    [
        (
            ["--nki-backend=simulator"],
            "3 passed, 1 deselected",
            "",
            ["simulate trn1 1", "simulate trn2 1", "simulate trn2 2"],
        ),
        (["--nki-backend=device"], "1 passed, 2 skipped", "this machine is a trn2.3xlarge", ["launch trn2 1"]),
        (["--nki-backend=device", "--nki-lnc=2"], "1 passed, 2 skipped", "must match", ["launch trn2 2"]),
        (["--simulation-only", "-k", "double"], "3 passed", "", []),
    ],
)
def test_one_option_chooses_where_our_tests_run(tmp_path, options, summary, reason, launches):
    machine = our_suite(Machine(tmp_path, "stand-in", "trn2.3xlarge"))
    report = machine.pytest(*options)
    assert summary in report and reason in report
    assert ["{event} {target} {lnc}".format(**event) for event in machine.events()] == launches


@pytest.mark.parametrize(
    ("sdk", "backend", "reason"),
    [(None, "simulator", "SDK is not installed"), ("stand-in", "device", "no Neuron device")],
)
def test_an_absent_back_end_skips_with_the_reason(tmp_path, sdk, backend, reason):
    report = our_suite(Machine(tmp_path, sdk)).pytest(f"--nki-backend={backend}")
    assert "3 skipped" in report and reason in report


@pytest.mark.slow
def test_simulation_only_rules_out_a_device(tmp_path):
    our_suite(Machine(tmp_path)).pytest("--simulation-only", "--nki-backend=device", status=pytest.ExitCode.USAGE_ERROR)
