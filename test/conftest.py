"""Kernel tests launch through the `launch` fixture, so that `--nki-backend` decides where they run."""

import pytest

from nki_samples import emulator

emulator.install()


def pytest_addoption(parser):
    parser.addoption("--simulation-only", action="store_true", help="use no device, which is also the default")


def pytest_configure(config):
    if config.getoption("--simulation-only") and config.getoption("--nki-backend") == "device":
        raise pytest.UsageError("--simulation-only rules out --nki-backend=device; give one of them")


def pytest_collection_modifyitems(config, items):
    """The other tests are about the emulator and the tools, and would learn nothing from another back end."""
    if config.getoption("--nki-backend") in ("simulator", "device"):
        config.hook.pytest_deselected(items=[item for item in items if "launch" not in item.fixturenames])
        items[:] = [item for item in items if "launch" in item.fixturenames]


@pytest.fixture(scope="session")
def launch(nki_launch):
    """`launch(kernel, target=None, lnc=1)` gives a function on arrays. On the emulator, a hazard is an error."""
    return lambda kernel, target=None, lnc=1: nki_launch(kernel, target, lnc, strict=True)
