"""Starts child processes that die with the test process, however it ends."""

import concurrent.futures
import shutil
import subprocess
import sys

# PR_SET_PDEATHSIG, then become the program.
_DIE_WITH_PARENT = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGKILL)
for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
    signal.signal(ignored_by_python, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])
"""

# The kernel sends that signal when the parent *thread* ends, so one lasting thread starts them all.
_parent = concurrent.futures.ThreadPoolExecutor(1, "parent-of-children")


def find(program):
    """Returns the path of a program on PATH, or raises an error that says how to install it."""
    if path := shutil.which(program):
        return path
    raise FileNotFoundError(f"{program} is not on PATH: run `make programs`")


def spawn(command, log, **options):
    """Starts `command` with its output appended to the file `log`. `options` go to Popen."""
    program, *arguments = map(str, command)
    with log.open("ab") as output:
        return _parent.submit(
            subprocess.Popen,
            [sys.executable, "-IS", "-c", _DIE_WITH_PARENT, find(program), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            **options,
        ).result()


def tail(log, lines=40):
    """Returns the last lines of a log file."""
    return "\n".join(log.read_text(errors="replace").splitlines()[-lines:])
