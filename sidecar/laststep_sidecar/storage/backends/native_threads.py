"""Lets obstore's threads leave Python before the interpreter shuts down.

obstore hands each result to the event loop from a Rust thread, and the loop can use it, and the
program end, before that call has returned. The thread then crashes the process, which loses its
exit code. pyo3-async-runtimes, on which obstore builds, has no call that stops those threads.
"""

import sys
import threading
import time

_PATIENCE_SECONDS = 2.0


def wait_until_out_of_python() -> None:
    """Waits, for at most two seconds, while a thread that Python did not start runs Python code."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    own = {thread.ident for thread in threading.enumerate()}
    while sys._current_frames().keys() - own and time.monotonic() < deadline:
        time.sleep(0.001)
