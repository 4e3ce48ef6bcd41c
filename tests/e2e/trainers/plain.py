"""Trains without a framework, under a test's control through the folder given as its argument.

Its ranks exchange their states at every step, so a lost peer makes the others exit 1, and a step
that is skipped, or a state from the wrong checkpoint, changes the final digest.

Each rank writes what it does to `journal/`, and obeys files in `orders/`. An order is named
VERB.RANK or VERB.all:

    hold-POINT   wait at `start`, `load`, `first-step`, `step`, `evaluation` or `save` until it goes
    exit         exit once, with the code that the file holds
    raise        raise, in every attempt
    measure      report a loss, count samples and time a section in every step
    diverge      report a loss of NaN in every step
    finish       end the loop on all ranks (rank 0 reads it)
"""

import hashlib
import json
import os
import socket
import sys
import time
from pathlib import Path

import laststep

STEP_SECONDS = 0.1
POLL_SECONDS = 0.05


def next_state(rank, step, states):
    return hashlib.sha256(f"{rank} {step} {states}".encode()).hexdigest()


def undisturbed_states(world_size, steps):
    """Returns each rank's state after `steps` steps of a run without faults."""
    states = [""] * world_size
    for step in range(steps):
        states = [next_state(rank, step, states) for rank in range(world_size)]
    return states


class ControlFolder:
    """A rank's link to the test: it reads the test's orders and writes the rank's journal."""

    def __init__(self, folder, attempt, rank):
        self._orders, self._rank = folder / "orders", rank
        self._journal = folder / "journal" / f"{attempt}.{rank}.{time.time_ns()}"

    def note(self, event, **details):
        with self._journal.open("a") as journal:
            journal.write(json.dumps({"event": event, **details}) + "\n")

    def order(self, verb):
        """Returns the file of an order that applies to this rank, or None."""
        paths = (self._orders / f"{verb}.{whom}" for whom in (self._rank, "all"))
        return next(filter(Path.exists, paths), None)

    def pause_at(self, point):
        """Blocks for as long as the test holds this rank at the named point."""
        if self.order(f"hold-{point}"):
            self.note("held", point=point)
            while self.order(f"hold-{point}"):
                time.sleep(POLL_SECONDS)


class Peers:
    """Connects every rank to rank 0 over TCP, in place of a process group."""

    def __init__(self, rank, world_size):
        self._rank = rank
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if rank == 0:
            self._server = socket.create_server(address)
            sockets = [self._server.accept()[0] for _ in range(world_size - 1)]
        else:
            sockets = [self._connect(address)]
        self._lines = [each.makefile("rw") for each in sockets]

    def gather(self, value):
        """Returns the values that all ranks pass to this call, in the order of their ranks."""
        if self._rank != 0:
            self._send([self._rank, value])
            return self._receive()[0]
        values = [value for _, value in sorted([[0, value], *self._receive()])]
        self._send(values)
        return values

    def _send(self, message):
        for line in self._lines:
            line.write(json.dumps(message) + "\n")
            line.flush()

    def _receive(self):
        texts = [line.readline() for line in self._lines]
        if not all(texts):
            raise ConnectionError("a peer has gone")
        return [json.loads(text) for text in texts]

    @staticmethod
    def _connect(address):
        while True:
            try:
                return socket.create_connection(address)
            except ConnectionRefusedError:
                time.sleep(POLL_SECONDS)


class Model:
    """The state that laststep saves and loads, which is one digest for each rank."""

    def __init__(self, control):
        self.state = ""
        self._control = control

    def save(self, checkpoint):
        path = checkpoint.directory / f"state-{checkpoint.rank}"
        path.touch(0o600)  # As safetensors makes its files.
        with path.open("w", buffering=1) as file:  # In halves, so that a save can be torn.
            file.write(f"{checkpoint.step}\n")
            self._control.pause_at("save")
            file.write(f"{self.state}\n")
        self._control.note("saved", step=checkpoint.step, reason=checkpoint.reason)

    def load(self, checkpoint):
        self._control.pause_at("load")
        rank = checkpoint.rank % checkpoint.world_size  # The job may have grown.
        text = (checkpoint.directory / f"state-{rank}").read_text()
        step, self.state = text.splitlines()
        assert int(step) == checkpoint.step


def main():
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
    control = ControlFolder(Path(sys.argv[1]), attempt, rank)
    control.note("started", pod=socket.gethostname(), arguments=sys.argv[2:])
    control.pause_at("start")
    peers, model = Peers(rank, world_size), Model(control)
    job = laststep.join(model)
    control.note("joined", step=job.step)
    control.pause_at("first-step")
    for step in job.steps():
        control.pause_at("step")
        if control.order("hold-evaluation"):
            with job.section("evaluation"):
                control.pause_at("evaluation")
        if control.order("measure"):
            with job.section("bookkeeping"):
                job.report(loss=1 / (step + 1))
                job.train_state.consumed_train_samples += 8
                job.train_state.floating_point_operations_so_far += 1e9
        if control.order("diverge"):
            job.report(loss=float("nan"))
        if order := control.order("exit"):
            code = int(order.read_text())
            order.unlink()
            sys.exit(code)
        if control.order("raise"):
            print("the loss is not a number")
            raise ArithmeticError(f"rank {rank} diverged")
        states, finish_requested = zip(
            *peers.gather([model.state, bool(control.order("finish"))]), strict=True
        )
        if finish_requested[0]:
            break
        time.sleep(STEP_SECONDS)
        model.state = next_state(rank, step, list(states))
        control.note("step", step=step + 1)
    control.note("finished", step=job.step, state=model.state)


if __name__ == "__main__":
    main()
