"""Notes in a journal when each save and load of a State began, and how long it took."""

import time

from laststep.torch import State


def time_saves_and_loads(journal):
    """Wraps the class's own methods, since a subclass's saves take a more cautious path."""
    save, load = State.save, State.load

    def note(event, start):
        journal.note(event, start=start, seconds=time.time() - start)

    def timed_save(self, checkpoint):
        start, written = time.time(), save(self, checkpoint)
        written.add_done_callback(lambda _: note("save", start))
        return written

    def timed_load(self, checkpoint):
        start = time.time()
        load(self, checkpoint)
        note("load", start)

    State.save, State.load = timed_save, timed_load
