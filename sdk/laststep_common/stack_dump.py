"""The main thread's stack, printed ahead of Python's dump of all threads.

That dump comes to the main thread last, and may never get there: it stops after 100 threads, and
can crash on the frames of one that is running.
"""

import faulthandler
import os
import signal

SIGNAL = signal.SIGURG
"""Harmless to a process that has not asked for it. Linux runs its handler before SIGABRT's when
both are pending, since it stacks handlers from the lowest number up."""


def print_on_signal() -> None:
    faulthandler.register(SIGNAL, file=2, all_threads=False, chain=True)
    # The launcher tells a rank from its loader's workers by who handles the signal.
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(SIGNAL))
