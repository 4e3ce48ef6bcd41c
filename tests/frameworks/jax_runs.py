"""Plays the job's part for a JAX state, in this process: joins, saves and resumes."""

import uuid

import orbax.checkpoint as ocp

from laststep import Checkpoint
from laststep.jax import ManagedState, State


class Runs:
    """Makes states of one kind, `State` or `ManagedState`, that share `folder`."""

    def __init__(self, folder, managed=False):
        self._folder, self._managed = folder, managed

    def state(self, tree, **arguments):
        if not self._managed:
            return State(tree)
        return ManagedState(tree, ocp.CheckpointManager(self._folder / "manager"), **arguments)

    def join(self, tree, checkpoint=None, **arguments):
        state = self.state(tree, **arguments)
        del tree  # a script's `State(create())` holds no other reference either
        state.on_join()
        if checkpoint:
            state.load(checkpoint)
        return state

    def save(self, state, step=1):
        directory = self._folder / (name := str(uuid.uuid4()))
        directory.mkdir()
        checkpoint = Checkpoint(directory, str(directory), step, "manual", uuid=name)
        state.save(checkpoint).result()
        return checkpoint


def train(state, step, count=2):
    for number in range(count):
        state.value = step(state.value)
        if number == 0:
            state.check_first_step()
    return state


def messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "laststep"]
