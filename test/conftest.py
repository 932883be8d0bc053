import contextlib
import os
import re
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from . import skips

# Tests run side by side and start processes of their own: one thread each is fastest.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        tested = re.match(
            r"test/(doctor|guard|patch|sampling|test_helpers|test_checkpoint)", item.nodeid
        )
        if tested or re.match(r"icefall_stability/(?!cli|recipe)", item.nodeid):
            item.add_marker("library")


def unexpected_skips(config):
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    return skips.unexpected(reporter.stats.get("skipped", []) if reporter else [])


def pytest_sessionfinish(session):
    if session.exitstatus == pytest.ExitCode.OK and unexpected_skips(session.config):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    for reason in unexpected_skips(config):
        terminalreporter.line(f"This lane does not allow this skip: {reason}", red=True)


@pytest.fixture(scope="session")
def shared_data():
    """The folder with real speech and logs, which is not part of the repository."""
    beside = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("ICEFALL_STABILITY_DATA", beside))
    if not folder.is_dir():
        pytest.skip(f"no real speech and logs at {folder}; set ICEFALL_STABILITY_DATA")
    return folder


@pytest.fixture(scope="session")
def icefall_root():
    """A checkout of k2-fsa/icefall."""
    if not os.environ.get("ICEFALL_ROOT"):
        pytest.skip("set ICEFALL_ROOT to a checkout of k2-fsa/icefall")
    return Path(os.environ["ICEFALL_ROOT"])


@pytest.fixture
def full_disk():
    """Makes a context in which the kernel refuses to let any file grow past a size."""
    resource = pytest.importorskip("resource")

    @contextlib.contextmanager
    def context(bytes_left):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (bytes_left, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return context
