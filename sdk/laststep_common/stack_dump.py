"""Prints the stack of a hung rank's main thread, ahead of Python's dump of all threads.

That dump comes to the main thread last, and may never get there: it stops after 100 threads, and
can crash on the frames of a thread that is running.
"""

import faulthandler
import os
import signal

SIGNAL = signal.SIGURG
"""The signal at which a rank prints its stack, and which other processes ignore by default.

Linux runs its handler before SIGABRT's when both are pending, since it stacks handlers from the
lowest number up.
"""


def print_on_signal() -> None:
    """Makes this process, but not its forks, print the receiving thread's stack at `SIGNAL`."""
    faulthandler.register(SIGNAL, file=2, all_threads=False, chain=True)
    # The launcher tells a rank from its loader's workers by who handles the signal.
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(SIGNAL))
