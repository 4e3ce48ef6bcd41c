"""Lets a forked rank exit without the interpreter's teardown when a restart will follow.

Tearing PyTorch down takes over a second, during which the whole job waits. Exit handlers still run
and open files are still flushed. Python keeps no list of open files, so the heap is searched.
"""

from __future__ import annotations

import _io
import atexit
import contextlib
import ctypes
import gc
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import NoReturn

from laststep import _heap
from laststep.errors import Interrupted
from laststep_common.protocol.messages import INTERRUPTED_EXIT_CODE

_frozen_files: list[weakref.ref[object]] = []
"""The file objects that existed at `gc.freeze()`, which `gc.get_objects` no longer lists."""


def freeze() -> None:
    """Calls `gc.freeze()` in the fork server, so that forked ranks keep sharing its memory.

    It first notes the open files, which a rank must still find and flush when it exits.
    """
    # A collection in a rank would otherwise visit, and so copy, every page of the fork server.
    gc.collect()
    _frozen_files.extend(map(weakref.ref, _unfrozen_files()))
    gc.freeze()


def _unfrozen_files() -> list[object]:
    """Returns the process's file objects, except those that existed before `gc.freeze()`."""
    # The base in C, since the files of `open` are only registered with the abstract class.
    return _heap.instances([_io._IOBase])


@contextlib.contextmanager
def skip_teardown_on_restart() -> Iterator[None]:
    """Exits the process at once if the block raises `Interrupted` or an `Exception`.

    A normal return, a `SystemExit` and a `KeyboardInterrupt` are left to the interpreter.
    """
    atexit.register(_unfreeze_at_exit)
    try:
        yield
    except Interrupted:
        code = INTERRUPTED_EXIT_CODE
    except Exception as error:
        code = 1
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        sys.excepthook(type(error), error, error.__traceback__)
    else:
        return
    _exit_without_teardown(code)


def _unfreeze_at_exit() -> None:
    """Undoes `gc.freeze()` when a forked rank exits normally, so that all finalizers run."""
    gc.collect()
    gc.unfreeze()
    gc.disable()  # the interpreter would begin its exit with the same collection, over everything


def _exit_without_teardown(code: int) -> NoReturn:
    """Joins the threads, runs the exit handlers, flushes all files, and exits with `code`."""
    atexit.unregister(_unfreeze_at_exit)
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    files = _unfrozen_files() + [file for each in _frozen_files if (file := each()) is not None]
    # Text goes into a compressor, which writes its trailer into a buffer only when it is closed.
    _call_on_each("flush", files)
    _call_on_each(
        "close", [file for file in files if type(file).__module__ in ("gzip", "bz2", "lzma")]
    )
    _call_on_each("flush", files)
    flush_output()
    os._exit(code)


def flush_output() -> None:
    """Flushes Python's standard output and error, and the C library's streams."""
    _call_on_each("flush", [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])
    ctypes.CDLL(None).fflush(None)


def _call_on_each(method: str, files: list[object]) -> None:
    """Calls the named method of each file, and ignores any error."""
    for file in files:
        with contextlib.suppress(Exception):
            getattr(file, method)()
