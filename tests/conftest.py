"""Sets up PATH for all tests, applies the test tiers, and reports the slowest files."""

import compileall
import gc
import os
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests import tiers

CHECKOUT = Path(__file__).parent.parent
LONG_FILE_SECONDS = 5
TOOLS = CHECKOUT / ".tools" / "bin"
os.environ["PATH"] = os.pathsep.join(
    [str(Path(sys.executable).parent), str(TOOLS), os.environ["PATH"]]
)
# Tests share few cores, where a thread that spins takes the one that it is waiting for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_sessionstart():
    """Compiles the source once, since many processes that tests start cannot write bytecode."""
    for package in ("sdk", "store", "sidecar", "operator", "cli"):
        compileall.compile_dir(CHECKOUT / package, quiet=2)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
def pytest_collection_modifyitems(config, items):
    """Applies the tables of tests/tiers.py."""

    def name(item):
        return item.nodeid.removeprefix("tests/").partition("[")[0]

    for item in items:
        item.add_marker(pytest.mark.xdist_group(tiers.group_of(name(item))))
        if tiers.is_slow(name(item)):
            item.add_marker(pytest.mark.slow)
    if hasattr(config, "workerinput"):  # Only an xdist worker has it.
        items.sort(key=lambda item: tiers.start_order(name(item)))


def pytest_collection_finish():
    """Hides the imported frameworks from the garbage collector, which trainers run often."""
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    """Lists the files that took longest, set-up included. `--durations` lists single tests."""
    seconds = Counter()
    for reports in terminalreporter.stats.values():
        for report in reports:
            if isinstance(report, pytest.TestReport):
                seconds[report.nodeid.partition("::")[0]] += report.duration
    long = [(file, took) for file, took in seconds.most_common() if took >= LONG_FILE_SECONDS]
    if long:
        terminalreporter.section(f"slowest files, of {seconds.total():.0f}s in all")
        for file, took in long:
            terminalreporter.line(f"{took:.0f}s {file}")
