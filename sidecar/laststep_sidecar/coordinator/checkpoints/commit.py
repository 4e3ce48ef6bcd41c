"""Commits each save that the ranks have finished as a checkpoint, or discards it, oldest first.

A commit writes three things: the manifest in the storage, a record in the store that the attempt's
token guards, and a marker file beside the manifest. Each write can be repeated, so a restarted
sidecar finishes what was left. The ranks learn of the commit only after the third.
"""

import contextlib
import errno
from collections.abc import Sequence
from dataclasses import replace

from laststep_common.formats.naming import checkpoint_name
from laststep_common.protocol.messages import MAX_TEXT_LENGTH, Save, SaveResult
from laststep_sidecar import results
from laststep_sidecar.context import Context
from laststep_sidecar.coordinator.checkpoints import adoption, protection
from laststep_sidecar.coordinator.checkpoints.drafts import draft, is_wanted, origin_of
from laststep_sidecar.coordinator.checkpoints.leftovers import Leftovers
from laststep_sidecar.coordinator.checkpoints.save_metrics import rescued_by, with_commit
from laststep_sidecar.coordinator.checkpoints.shared import (
    best_for_ranks,
    commit_key,
    still_protected,
    unusable_path_message,
)
from laststep_sidecar.stopwatch import Stopwatch
from laststep_sidecar.storage.manifest import Manifest
from laststep_sidecar.storage.repository import Damage, Repository, Unusable
from laststep_store.schema import keys
from laststep_store.schema.records import Attempt, CheckpointState, Commit, Outcome, Report

OUTCOMES_KEPT = 8
# How long a failing commit is retried: for a background save, for a save that the ranks wait for,
# and once the record is written.
MANIFEST_PATIENCE_SECONDS = 2.0
LAST_SAVE_PATIENCE_SECONDS = 20.0
MARKER_PATIENCE_SECONDS = 60.0
# How long a notice's save whose upload has failed gets to become protected instead.
PROTECTION_PATIENCE_SECONDS = 180.0
# A volume gives these while it is unreachable or read-only. They say nothing about the save.
_OUTAGE_ERRNOS = frozenset(
    {
        errno.EACCES,
        errno.EHOSTDOWN,
        errno.EIO,
        errno.ENOTCONN,
        errno.EPERM,
        errno.EROFS,
        errno.ESTALE,
        errno.ETIMEDOUT,
    }
)


def next_result(state: CheckpointState, reports: Sequence[Report]) -> SaveResult | None:
    """Returns the result of the oldest save that has yet to be committed or discarded.

    The result is merged from all workers' `reports`, and is `None` until each has reported that
    save. Raises `results.Conflict` if the ranks did not make the same saves.
    """
    if conflict := next((report.conflict for report in reports if report.conflict), None):
        raise results.Conflict(conflict)
    results.check_ends(
        [step for r in reports if r.saves_begun > state.settled for step in r.ended_at],
        [report.step for report in reports if report.step is not None],
    )
    return results.merge([results.find(report.results, state.settled) for report in reports])


def _has_successor(save: Save, reports: Sequence[Report]) -> bool:
    """Returns whether every worker has written a later save that can take this one's place."""
    written = (
        {r.save.ordinal for r in report.results if not (r.error or r.only_if_best)}
        for report in reports
    )
    return max(set.intersection(*written), default=-1) > save.ordinal


def _can_never_save(save: Save, state: CheckpointState) -> bool:
    """Returns whether to fail the job because the files that the script saved cannot be stored.

    The job fails if this is its final save, which would otherwise be retried for ever. It also
    fails if it has no checkpoint yet and the previous save failed too, so that the user learns of
    the problem early and not after days.
    """
    has_saved = state.resume is not None or any(outcome.kept for outcome in state.outcomes)
    return save.end is not None or (not has_saved and bool(state.last and state.last.error))


def _recent(outcomes: tuple[Outcome, ...]) -> tuple[Outcome, ...]:
    """Returns the last few saves' outcomes, always including that of the last committed save."""
    recent = outcomes[-OUTCOMES_KEPT:]
    kept = [outcome for outcome in outcomes if outcome.kept]
    return (kept[-1], *recent[1:]) if kept and kept[-1] not in recent else recent


class _Superseded(Exception):
    """The save that was being committed has been deleted, because a newer save replaces it."""


async def _seal(repository: Repository, name: str, manifest: Manifest) -> Commit:
    """Writes a save's manifest, which is the first step of a commit, and returns its commit record.

    Raises `_Superseded` if a rank or a sidecar is deleting the save because a newer one replaces
    it. That is checked only after the write, for the reason that `storage/uncommitted.py` gives.
    """
    try:
        commit = await repository.seal(name, manifest)
    except OSError:
        if not await repository.is_superseded(name):
            raise
    else:
        if not await repository.is_superseded(name):
            return commit
    raise _Superseded


async def uploaded_after_all(repository: Repository, name: str, result: SaveResult) -> SaveResult:
    """Returns a skipped save's `result` as a success, if every worker has in fact uploaded it.

    A sidecar that restarts forgets its uploads, and may skip such a save for a newer one that
    another worker never finishes. If the storage cannot be read, the save stays skipped.
    """
    with contextlib.suppress(OSError, ValueError, results.Conflict):
        if found := await adoption.candidate(repository, name):
            whole = await adoption.merged_result(repository, found)
            if whole.save == result.save and not whole.error:
                return replace(result, files=whole.files, error=None, superseded=False)
    return result


class Committer:
    """Provides the coordinator's task that commits or discards each save that the ranks finish."""

    def __init__(self, context: Context, leftovers: Leftovers) -> None:
        self._context, self._leftovers = context, leftovers
        self._failing, self._unprotected = Stopwatch(), Stopwatch()
        self._recorded = ""
        """The name of the last checkpoint whose commit record is known to be in the store."""

    async def settle(self) -> None:
        """Commits or discards the oldest pending save, if every worker has reported its result.

        The save is committed if it succeeded everywhere, unless it was made with `only_if_best` and
        is not the best. Otherwise its outcome is recorded, and its folder is left to the garbage
        collector. A storage error that may pass is raised, so that the task is retried. The job
        fails if the ranks disagree about their saves, if the path is not the job's to use, if the
        script's files can never be committed, or if a launcher has found that it will make none.
        """
        context = self._context
        attempt, state = context.worker.active, context.records.checkpoint_state
        if not (attempt and attempt.stage != "ended" and state) or state.fatal:
            return
        reports = context.records.member_reports()
        for launcher in (report.launcher for report in reports):
            if launcher and launcher.refusal and launcher.token == attempt.token:
                refusal = launcher.refusal[:MAX_TEXT_LENGTH]
                await context.amend(state, fatal=refusal).commit(context.store)
                return
        if not state.ready:
            return
        try:
            result = next_result(state, reports)
        except results.Conflict as conflict:
            await context.amend(state, fatal=str(conflict)).commit(context.store)
            return
        if result is None or state.inherited:
            return
        name = checkpoint_name(attempt.token, result.save)
        if name in context.records.commits:
            # A sidecar that has restarted since may no longer find what it had uploaded.
            result = replace(result, error=None, superseded=False)
        queue, path = context.worker.queue, attempt.policy.path
        if result.superseded and path and queue and not queue.outage:
            result = await uploaded_after_all(context.open_repository(path), name, result)
        if result.error and result.staged and self._awaits_protection(attempt, result.save):
            return
        outcome = Outcome(
            result.save,
            context.clock.time(),
            result.seconds,
            None if result.superseded else result.error,
            kept=False,
            not_finite=result.not_finite,
        )
        wanted = name in context.records.commits or is_wanted(
            result, context.records.history(), attempt.policy.best
        )
        wanted = wanted and not result.superseded
        if attempt.policy.path is None:
            await self._close(attempt, state, outcome, name)
            return
        permanent = result.permanent
        if wanted and result.error is None:
            try:
                repository = context.open_repository(attempt.policy.path)
                await self._commit(attempt, state, result, name, repository)
                return
            except _Superseded:
                pass
            except Unusable as error:
                if context.is_current(state):
                    await context.amend(state, fatal=unusable_path_message(attempt, error)).commit(
                        context.store
                    )
                return
            except (OSError, ValueError, Damage) as error:
                if isinstance(error, OSError) and self._is_worth_retrying(name, result.save, error):
                    raise
                if isinstance(error, OSError) and not result.save.blocking:
                    await self._require_bucket(attempt.policy.path)
                outcome = replace(outcome, error=f"the commit: {error}"[:MAX_TEXT_LENGTH])
                permanent = isinstance(error, ValueError)
        if permanent and outcome.error and _can_never_save(result.save, state):
            if context.is_current(state):
                fatal = f"the script's checkpoints cannot be saved: {outcome.error}"
                await context.amend(state, fatal=fatal).commit(context.store)
            return
        if await self._close(attempt, state, outcome, name):
            self._leftovers.add(name)

    def _awaits_protection(self, attempt: Attempt, save: Save) -> bool:
        """Returns whether a save that the storage has refused may yet let the ranks exit."""
        context = self._context
        waited = self._unprotected.read((attempt.token, save), context.clock.monotonic())
        return (
            waited < PROTECTION_PATIENCE_SECONDS
            and protection.may_hand_over(save, attempt, context.records)
            and protection.is_within_reach(attempt, context.records)
        )

    async def _require_bucket(self, path: str) -> None:
        """Raises `OSError` if `path` is in a bucket that cannot be written to at the moment.

        The error makes the task try the commit again, instead of recording the save as failed.
        """
        if not (repository := self._context.open_repository(path)).is_mounted:
            await repository.files.probe(write=True)

    def _is_worth_retrying(self, name: str, save: Save, error: OSError) -> bool:
        """Returns whether to try a failed commit again, rather than give the written save up.

        An outage is waited out, unless a newer save is ready. Any other error is retried only
        briefly, because on a full disk old checkpoints must get their turn to be deleted.
        """
        reports = self._context.records.member_reports()
        if error.errno in _OUTAGE_ERRNOS and not _has_successor(save, reports):
            return True
        recorded = name in self._context.records.commits or name == self._recorded
        failing = self._failing.read((name, recorded), self._context.clock.monotonic())
        if recorded:
            return failing < MARKER_PATIENCE_SECONDS
        return failing < (
            LAST_SAVE_PATIENCE_SECONDS if save.blocking else MANIFEST_PATIENCE_SECONDS
        )

    async def _commit(
        self,
        attempt: Attempt,
        state: CheckpointState,
        result: SaveResult,
        name: str,
        repository: Repository,
    ) -> None:
        """Writes a save's manifest, commit record and marker where missing, then its outcome."""
        context = self._context
        began = context.clock.monotonic()
        commit = context.records.commits.get(name)
        if commit is None:
            await repository.require_owner(context.job)
            commit = await _seal(repository, name, self._draft(attempt, state, result))
            sealing = context.clock.monotonic() - began
            if not context.is_current(state):
                return
            rescued = rescued_by(commit, state, context.records.member_reports())
            save_metrics = with_commit(
                context.records.save_metrics, commit, result, sealing, rescued
            )
            if not (state.protected and state.protected.name == name):
                save_metrics = replace(save_metrics, last_protect_seconds=None)
            recording = context.records.transaction(attempt.token).unchanged(keys.CHECKPOINT_STATE)
            recording.absent(commit_key(name)).put(commit_key(name), commit)
            recording.swap(keys.SAVE_METRICS, save_metrics)
            if not await recording.commit(context.store):
                return
        self._recorded = name
        if not await repository.is_marked(name):
            await repository.mark(commit)
        seconds = result.seconds + context.clock.monotonic() - began
        outcome = Outcome(result.save, commit.timestamp, seconds, not_finite=commit.not_finite)
        await self._close(attempt, state, outcome, name, commit)

    def _draft(self, attempt: Attempt, state: CheckpointState, result: SaveResult) -> Manifest:
        save, reports = result.save, self._context.records.member_reports()
        parts = (results.find(report.results, save.ordinal) for report in reports)
        # An attempt's first save is always read back, which reveals a volume that is not shared.
        complete = save.ordinal > 0 and all(part and part.files for part in parts)
        now = self._context.clock.time()
        origin, is_mounted = origin_of(attempt, state), self._context.storage().is_mounted
        return draft(origin, result, now, is_mounted=is_mounted, complete=complete)

    async def _close(
        self,
        attempt: Attempt,
        state: CheckpointState,
        outcome: Outcome,
        name: str,
        commit: Commit | None = None,
    ) -> bool:
        """Records in the store that a save was committed, was discarded or has failed.

        The ranks learn the save's `outcome` from this record. Returns `False` if the record has
        changed meanwhile, so that nothing was written.
        """
        context, records = self._context, self._context.records
        current = records.checkpoint_state
        # Garbage collection may have amended the state meanwhile, which is no reason to start over.
        if current is None or (current.token, current.settled) != (state.token, state.settled):
            return False
        # The ranks have left on this save, so the next attempt has to try again.
        if commit is None and current.handed_over and current.handed_over.name == name:
            return False
        history = [c for c in records.commits.values() if c.name != name]
        closing = context.amend(
            current,
            settled=current.settled + 1,
            protected=still_protected(current, commit),
            outcomes=_recent((*current.outcomes, outcome)),
            best=best_for_ranks([*history, commit] if commit else history, attempt.policy),
        )
        if commit is None:
            closing.unchanged(commit_key(name)).delete(commit_key(name))
        if outcome.error and name not in records.commits:  # or it has been counted as saved
            save_metrics = records.save_metrics
            closing.swap(
                keys.SAVE_METRICS, replace(save_metrics, failed_saves=save_metrics.failed_saves + 1)
            )
        return await closing.commit(context.store)
