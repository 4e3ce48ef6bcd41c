"""`spec.attach`: what the launcher makes of commands that would train without an adapter."""

import sys

import pytest

from laststep.launcher.attach_watch import NEVER_ATTACHED
from laststep_common.protocol.messages import ATTACH_VARIABLE

ATTACH = {ATTACH_VARIABLE: "1"}
NOTE = "from laststep._attach import notes; import time; notes.note_{}"
# A library with the name of PyTorch's, which is all that the launcher can see from outside.
LOADS_TORCH = """
import mmap, pathlib, sys, time
library = pathlib.Path(sys.argv[1], "libtorch_python.so")
library.write_text("x")
with library.open("r+b") as file:
    mapped = mmap.mmap(file.fileno(), 0)
time.sleep(600)
"""


def refusal_of(launcher):
    return launcher.until(lambda status: status.refusal).refusal


def test_a_command_that_ends_without_joining_is_no_success(start):
    launcher = start(["true"], **ATTACH)
    launcher.launch()
    assert refusal_of(launcher) == NEVER_ATTACHED
    assert (launcher.status.running, launcher.status.exits) == (True, ())

    launcher.order()
    assert [exit.code for exit in launcher.exits()] == [1]


@pytest.mark.parametrize(
    ("script", "code"), [("raise SystemExit(3)", 3), (NOTE.format("joined()"), 0)]
)
def test_an_early_failure_and_a_run_that_has_joined_end_as_usual(start, script, code):
    launcher = start([sys.executable, "-c", script], **ATTACH)
    launcher.launch()
    assert ([exit.code for exit in launcher.exits()], launcher.status.refusal) == ([code], None)


def test_a_refusal_gets_past_a_shell_and_lasts_for_one_attempt(start, tmp_path):
    script = NOTE.format("refusal('do it\\notherwise')")
    shell = '[ -e "$2" ] && exit 3; touch "$2"; "$0" -c "$1" >/dev/null 2>&1; sleep 600'
    launcher = start(["sh", "-c", shell, sys.executable, script, tmp_path / "ran"], **ATTACH)
    launcher.launch()
    assert refusal_of(launcher) == "do it otherwise"

    launcher.launch("second")
    launcher.until(lambda status: status.token == "second")
    assert ([exit.code for exit in launcher.exits()], launcher.status.refusal) == ([3], None)


@pytest.mark.parametrize(
    "python",
    [[sys.executable, "-I"], ["env", "PYTHONPATH=/app", sys.executable]],
    ids=["isolated", "PYTHONPATH replaced"],
)
def test_a_python_without_the_hooks_is_found_while_it_runs(start, tmp_path, python):
    (script := tmp_path / "train.py").write_text(LOADS_TORCH)
    launcher = start([*python, script, tmp_path], **ATTACH)
    launcher.launch()
    assert "PYTHONPATH=$PYTHONPATH:/app" in refusal_of(launcher)


def test_only_the_python_without_hooks_or_leave_is_named(start, tmp_path):
    (script := tmp_path / "train.py").write_text(LOADS_TORCH)
    shell = f"""
        mkdir "$2/hooked" "$2/exempt" "$2/isolated"
        "$0" "$1" "$2/hooked" & hooked=$!
        {ATTACH_VARIABLE}=0 "$0" -I "$1" "$2/exempt" & exempt=$!
        for pid in $hooked $exempt; do
            until grep -q libtorch /proc/$pid/maps; do sleep 0.05; done
        done
        "$0" -E "$1" "$2/isolated"
    """
    launcher = start(["sh", "-c", shell, sys.executable, script, tmp_path], **ATTACH)
    launcher.launch()
    assert " -E " in refusal_of(launcher).partition("`. ")[0]
