"""Runs a real rank that does only what a test sends it. `rig.Rank` is the other end.

Each line of standard input is an expression, for the training thread or for a second thread.
"""

import concurrent.futures
import json
import os
import queue
import threading
from pathlib import Path

import laststep


class Weights:
    """A state whose `value` changes with every step, so a resumed rank shows what it loaded."""

    def __init__(self):
        self.value = 0
        self.saves = []
        self.next_saves = []
        """Functions that stand in for `write`, one for each of the coming saves."""
        self.pending = []

    def save(self, checkpoint):
        self.saves.append([checkpoint.step, checkpoint.reason])
        self.last = checkpoint
        return (self.next_saves.pop(0) if self.next_saves else write)(checkpoint)

    def load(self, checkpoint):
        self.value = int(file_of(checkpoint).read_text())


def file_of(checkpoint):
    return checkpoint.directory / f"weights-{checkpoint.rank}"


def write(checkpoint):
    file_of(checkpoint).write_text(f"{state.value:08d}")


def in_background(checkpoint):
    """Writes half of the file now, and returns a future that `complete` finishes."""
    future, text = concurrent.futures.Future(), f"{state.value:08d}"
    file_of(checkpoint).write_text(text[:4])
    state.pending.append((future, file_of(checkpoint), text))
    return future


def complete():
    """Finishes the oldest save that `in_background` has begun."""
    future, path, text = state.pending.pop(0)
    path.write_text(text)
    future.set_result(None)


def on_full_disk(checkpoint):
    """Fails in the middle of a save, as on a full disk."""
    file_of(checkpoint).write_text("0")
    Path("/dev/full").write_text("0")


def join(**options):
    global job
    job = laststep.join(state, **options)
    return job.step


def train(until):
    """Calls `job.advance` up to the step `until` or a stop, and returns the step reached."""
    while job.step < until:
        state.value += 1
        if not job.advance():
            break
    return job.step


def loop(total, at=None):
    """Runs `job.steps(total)`, and returns the steps yielded. `at` maps steps to extra calls."""
    seen = []
    for step in job.steps(total):
        seen.append(step)
        state.value += 1
        (at or {}).get(step, lambda: None)()
    return seen


def answer(number, source, mode):
    """Runs one command from the test, and writes back its value or its exception."""
    try:
        reply = {"value": eval(compile(source, "<test>", mode), globals())}
    except BaseException as error:
        reply = {"error": f"{type(error).__name__}: {error}"}
    with replying:
        os.write(replies, json.dumps([number, reply], default=str).encode() + b"\n")


def listen():
    """Reads commands, and runs each at once or queues it for the training thread."""
    # Not `sys.stdin`: a child of `multiprocessing` closes that, and would wait for its lock.
    for line in os.fdopen(os.dup(0)):
        beside, *command = json.loads(line)
        if beside:
            answer(*command)
        else:
            commands.put(command)
    os._exit(0)


if __name__ == "__main__":
    state, job = Weights(), None
    commands, replying, replies = queue.SimpleQueue(), threading.Lock(), os.dup(1)
    os.dup2(2, 1)
    threading.Thread(target=listen, daemon=True).start()
    while True:
        answer(*commands.get())
