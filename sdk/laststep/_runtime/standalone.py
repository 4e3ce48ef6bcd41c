"""Implements `job.stop` and `job.best` outside a TrainingJob, where there are no sidecars."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
import shutil
from pathlib import Path
from typing import Any

from laststep._adapters.base import Adapter
from laststep._runtime import peers, scratch
from laststep._runtime.peers import Peers
from laststep._runtime.rank_io import SaveRequest
from laststep._saving import best
from laststep._saving.best import Criterion
from laststep._saving.lockstep import Lockstep
from laststep._saving.save_task import SaveTask
from laststep.checkpoint import Checkpoint, State
from laststep.errors import SaveFailed, UsageError
from laststep_common.formats.naming import checkpoint_name, checkpoint_uuid
from laststep_common.protocol.messages import Save, SaveResult, Stop

log = logging.getLogger("laststep")

_runs = itertools.count()
_NO_PEERS = (
    "outside a TrainingJob, ranks agree on the best checkpoint through their framework's store, "
    "and this script has none. Call torch.distributed.init_process_group() or "
    "jax.distributed.initialize() before the loop"
)


class Standalone:
    """One rank's stand-in for the sidecars, in a script that runs outside a TrainingJob.

    The ranks agree through their framework's key-value store. Only the best checkpoint so far is
    written, to a temporary folder.
    """

    def __init__(
        self, state: State, rank: int, world_size: int, criterion: Criterion | None
    ) -> None:
        self._state, self._criterion = state, criterion
        self._rank, self._world_size = peers.rank_and_world_size() or (rank, world_size)
        # The store outlives a run, in a script that makes several and under torchrun's restarts.
        self._name = f"run-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{next(_runs)}"
        self._peers: Peers | None = None
        self._lockstep = Lockstep(state, self._world_size, self._name)
        self._metric_names: set[str] = set()
        self._folder: Path | None = None
        self._best: Checkpoint | None = None
        self._error: UsageError | SaveFailed | None = None
        """The error that has made `job.best` unavailable for the rest of the run, if any."""

    @property
    def identity(self) -> tuple[int, int]:
        """This process's rank and the world size, from the framework if it has them."""
        return self._rank, self._world_size

    @property
    def peers(self) -> Peers | None:
        """The channel to the other ranks, or `None` for one rank or with no key-value store."""
        # It is looked for again and again, since a script may set up its ranks after `join`.
        if self._peers is None and self._world_size > 1:
            self._peers = Peers.find(self._name, self._rank, self._world_size)
        return self._peers

    def propose_stop(self, stop: Stop) -> Stop:
        """Proposes a step at which all ranks stop, and returns the first proposal of any rank."""
        return Stop(**self.peers.propose("stop", vars(stop))) if self.peers else stop

    def poll_stop(self) -> Stop | None:
        """Returns the stop that any rank has asked for with `job.stop`, or `None` if none has."""
        try:
            stop = self.peers.peek("stop") if self.peers else None
        except RuntimeError:  # the store's host has left its loop, and exited
            return None
        return Stop(**stop) if stop else None

    def best(self) -> Checkpoint | None:
        """Returns the best checkpoint so far, or `None`, as `job.best` outside a TrainingJob.

        If an earlier `job.save` could not choose or write the best checkpoint, this raises its
        error.
        """
        if self._error:
            raise self._error
        if self._criterion and (message := best.absent(self._criterion, self._metric_names)):
            raise UsageError(message)
        return self._best

    def save(self, save: Save, request: SaveRequest) -> None:
        """Implements `job.save` outside a TrainingJob: it writes only a new best checkpoint.

        All ranks call it together, and rank 0's metrics decide. A failure is raised at once if the
        script uses `only_if_best` or `join(best=...)`. Otherwise it is logged, and raised when the
        script reads `job.best`.
        """
        wanted = request.only_if_best or self._criterion is not None
        if self._error is None:
            try:
                self._keep_if_best(save, request)
            except (UsageError, SaveFailed) as error:
                if self._lockstep.broken:
                    raise
                self._error = error
                if not wanted and self._rank == 0:
                    log.warning("job.best will not be available: %s", error)
        if self._error and wanted:
            raise self._error

    def _keep_if_best(self, save: Save, request: SaveRequest) -> None:
        if self._world_size > 1 and self.peers is None:
            raise UsageError(_NO_PEERS)
        names, metrics = self._broadcast([sorted(request.names), request.metrics])
        self._metric_names.update(names)
        if not names:
            return
        criterion = self._criterion or best.infer(self._metric_names)
        if criterion is None:
            raise UsageError(best.ambiguous(self._metric_names))
        if request.only_if_best and (message := best.absent(criterion, self._metric_names)):
            raise UsageError(message)
        if criterion.prefers(metrics, self._best.metrics if self._best else None):
            beaten, self._best = self._best, self._write(save, metrics)
            if beaten and self._rank == 0:
                shutil.rmtree(beaten.directory, ignore_errors=True)

    def _write(self, save: Save, metrics: dict[str, float]) -> Checkpoint:
        """Writes a checkpoint on all ranks, and raises `SaveFailed` on all if any has failed."""
        if self._folder is None:
            self._folder = self._shared_folder()
            # An adapter would only reserve memory for saves in the background.
            if not isinstance(self._state, Adapter) and hasattr(self._state, "prepare"):
                self._state.prepare()
        directory = self._folder / checkpoint_name(self._folder.name, save)
        checkpoint = Checkpoint(
            directory=directory,
            url=str(directory),
            step=save.step,
            reason=save.reason,
            blocking=True,
            uuid=checkpoint_uuid(self._folder.name, save),
            metrics=metrics,
            rank=self._rank,
            world_size=self._world_size,
        )
        results: list[SaveResult] = []
        saving = SaveTask(checkpoint, SaveResult(save), results.append, self._lockstep)
        saving.start(self._state, None)
        if error := self._first_error(results[0].error):
            if self._rank == 0:
                shutil.rmtree(directory, ignore_errors=True)
            raise SaveFailed(
                f"the best checkpoint so far could not be written to {self._folder} ({error}). "
                f"If that folder is full or read-only, set {scratch.VARIABLE} to another folder"
            )
        return dataclasses.replace(checkpoint, blocking=False, declared=[])

    def _shared_folder(self) -> Path:
        """Creates a temporary folder that all ranks can see, or raises `UsageError`."""
        errors = []
        for parent in self._broadcast(scratch.parents()):
            name = error = None
            try:
                name = scratch.create(parent) if self._rank == 0 else None
            except OSError as failure:
                error = f"rank 0: {failure}"
            if name := self._broadcast(name):
                try:
                    scratch.use(Path(name), self._rank)
                except OSError as failure:
                    error = f"rank {self._rank}: {failure}"
            if not (error := self._first_error(error)):
                return Path(name or "")
            errors.append(error)
        raise UsageError(
            f"outside a TrainingJob the best checkpoint needs a folder that all ranks share "
            f"({'; '.join(errors)}). Set {scratch.VARIABLE} to one"
        )

    def _broadcast(self, value: Any) -> Any:
        return self.peers.broadcast(value) if self.peers else value

    def _first_error(self, error: str | None) -> Any:
        """Returns, on all ranks, the error of the lowest rank that has one, or else `None`."""
        errors = self.peers.gather(error) if self.peers else [error]
        return self._broadcast(next(filter(None, errors), None))
