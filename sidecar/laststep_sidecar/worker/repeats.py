"""Compares the steps that a rank trains a second time with the first time. It does no I/O.

After a resume, the steps since the checkpoint are trained again. If their batches, random state or
learning rates differ, the script has failed to save something. `laststep._resume_check.recorder`
says what ranks record. `step_history.py` keeps those records in the store, where they outlive the
rank and its pod.
"""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from laststep_common.formats.naming import checkpoint_uuid
from laststep_common.protocol.messages import (
    BATCH,
    GENERATOR,
    MODEL_INPUT,
    Difference,
    RankStatus,
    StepSeries,
)
from laststep_sidecar.observable import Observable, OnChange
from laststep_store.schema.records import Attempt, CheckpointState, StepHistory

LEARNING_RATE = "learning rate"
_AGAIN = "when this step was trained again"
_DATA_REMEDY = "Save the position in the data, and any batch that is fetched ahead"
_MESSAGES = {
    BATCH: f"the loader gave another batch {_AGAIN}. {_DATA_REMEDY}",
    MODEL_INPUT: f"the model was given another input {_AGAIN}. {_DATA_REMEDY}",
    GENERATOR: (
        f"it was in another state {_AGAIN}. Save its state, and let no code that a resume skips "
        f"or that runs by the clock draw from it"
    ),
}


def setup(attempt: Attempt) -> str:
    """Returns a hash of the job's UID, spec, world size and requested rollback.

    Two attempts' steps are expected to match, and are compared, only if this hash is the same.
    """
    parts = attempt.job_uid, attempt.revision, attempt.world_size, attempt.policy.rollback
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def compare(first: StepSeries, again: StepSeries) -> Iterator[Difference]:
    """Yields how the batches, random state or learning rates of steps differ between two attempts.

    `first` is a rank's record of the steps after a checkpoint, and `again` is its record of
    training them again after a resume. Nothing is compared if the checkpoint or the script's edits
    differ.
    """
    if (first.checkpoint, first.edits) != (again.checkpoint, again.edits):
        return
    second_step = again.steps[1].digests if len(again.steps) > 1 else {}
    for before, now in zip(first.steps, again.steps, strict=False):
        for name, digest in now.digests.items():
            item = name.partition("/")[0]
            # A generator that changed only in the first step may have been changed by the restore
            # or by a validation run, and need not affect training.
            if item.endswith(GENERATOR) and name not in second_step:
                continue
            message = _MESSAGES.get(GENERATOR if item.endswith(GENERATOR) else item)
            if message and before.step == now.step and before.digests.get(name, digest) != digest:
                yield Difference(item, message, now.step)
    yield from _compare_rates(first, again)


def _compare_rates(first: StepSeries, again: StepSeries) -> Iterator[Difference]:
    """Yields the first repeated step with another learning rate, for each of the parameter groups.

    `first` and `again` are one rank's records of the same steps, before and after a resume.
    """
    groups = max((len(record.rates) for record in again.steps), default=0)
    steps = [
        record.step
        for record, other in zip(first.steps, again.steps, strict=False)
        if record.step == other.step and len(record.rates) == len(other.rates) == groups
    ]
    for group in range(groups):
        saved = [first.rates[group]] if len(first.rates) == groups else []
        before, now = (
            saved + [record.rates[group] for record in series.steps if record.step in steps]
            for series in (first, again)
        )
        pairs = enumerate(zip(before, now, strict=False))
        index = next((i for i, (one, other) in pairs if one != other), None)
        if index is None or (_may_follow_a_loss(before, index) and _may_follow_a_loss(now, index)):
            continue
        message = (
            f"it was {before[index]:.9g} the first time, and {now[index]:.9g} {_AGAIN}. Save the "
            f"scheduler, or whatever the rate is worked out from"
        )
        yield Difference(LEARNING_RATE, message, steps[index - len(saved)])


def _may_follow_a_loss(rates: Sequence[float], index: int) -> bool:
    """Returns whether a series of learning rates could come from `ReduceLROnPlateau`.

    Such a scheduler depends on the loss, so a GPU's rounding can move a cut to another step even
    after an exact resume. `index` is where two attempts' rates first differ. A difference at 0 is
    never excused, because `rates[0]` is the rate that the checkpoint holds.
    """
    if index == 0:
        return False
    rises = any(later > earlier for earlier, later in itertools.pairwise(rates[index - 1 :]))
    rests = any(later == earlier for earlier, later in itertools.pairwise(rates))
    return not rises and (rests or len(rates) < 3)


def extended(known: StepSeries | None, recorded: StepSeries) -> StepSeries:
    """Merges two records of one rank's steps after the same checkpoint, preferring the older one.

    `known` is the older record, and `recorded` adds only the steps beyond its end. If the script
    was edited between the two, `recorded` replaces `known`.
    """
    if known is None or known.edits != recorded.edits:
        return recorded
    return replace(known, steps=known.steps + recorded.steps[len(known.steps) :])


class RepeatChecker(Observable):
    """Checks that the steps which a worker trains again after a resume match their first run.

    For that it keeps each rank's step digests: the checksums of each step's batch and random state,
    and its learning rates.
    """

    def __init__(self, on_change: OnChange) -> None:
        super().__init__(on_change)
        self.earlier: Mapping[int, StepHistory] | None = None
        """Earlier attempts' step digests by rank, from the store, or `None` until read."""
        self._stored: Mapping[int, StepHistory] = {}
        self._series: Mapping[int, Mapping[str, StepSeries]] = {}
        """The step digests, by rank and by the UUID of the checkpoint that the steps follow."""
        self._committed: str | None = None
        """The UUID of the checkpoint that a restart would resume."""

    def histories_loaded(self, attempt: Attempt, found: Mapping[int, StepHistory]) -> None:
        """Keeps earlier attempts' records of each rank's steps, which were read from the store.

        Records made with another spec or world size are dropped, since those steps cannot match.
        """
        self.earlier = {rank: each for rank, each in found.items() if each.setup == setup(attempt)}
        self._stored = self.earlier
        self._series = {
            rank: {series.checkpoint: series for series in history.series}
            for rank, history in self.earlier.items()
        }

    def histories_stored(self, histories: Mapping[int, StepHistory]) -> None:
        """Notes that these records of the ranks' steps are stored, so `unstored` omits them."""
        self._stored = {**self._stored, **histories}

    def differences(self, rank: int, status: RankStatus) -> Iterator[Difference]:
        """Yields how a rank's recorded steps differ from the same steps in an earlier attempt."""
        history = self.earlier.get(rank) if self.earlier else None
        for first, again in itertools.product(history.series if history else (), status.series):
            yield from compare(first, again)

    def unstored(
        self,
        attempt: Attempt,
        checkpoint_state: CheckpointState | None,
        ranks: Mapping[int, RankStatus],
    ) -> dict[int, StepHistory]:
        """Returns, by rank, the records of training steps that have yet to be written to the store.

        It first merges in the checksums of new steps from `ranks`, which holds the ranks' statuses.
        """
        if self.earlier is None or checkpoint_state is None:
            return {}
        kept = [outcome.save for outcome in checkpoint_state.outcomes if outcome.kept]
        if kept:
            self._committed = checkpoint_uuid(attempt.token, kept[-1])
        elif self._committed is None and checkpoint_state.resume:
            self._committed = checkpoint_state.resume.uuid
        changed = {}
        for rank, status in ranks.items():
            if status.series:
                history = StepHistory(setup(attempt), self._merge(rank, status.series))
                if history != self._stored.get(rank):
                    changed[rank] = history
        return changed

    def _merge(self, rank: int, recorded: Sequence[StepSeries]) -> tuple[StepSeries, ...]:
        """Adds a rank's newly recorded steps to the known ones, and returns those still useful.

        Steps are grouped by the save that they follow. A group is useful if a restart could repeat
        it: if it follows the last committed checkpoint, or one of the rank's last two saves.
        """
        known = dict(self._series.get(rank, {}))
        known |= {s.checkpoint: extended(known.get(s.checkpoint), s) for s in recorded}
        wanted = {self._committed, *(series.checkpoint for series in recorded[-2:])}
        kept = {uuid: series for uuid, series in known.items() if uuid in wanted}
        self._series = {**self._series, rank: kept}
        return tuple(kept.values())
