"""The coordinator's duty after commits: missing checksums, retention, sweeping, and audits.

It runs beside the commits, so that no deadline waits for a second read or a slow deletion.
"""

from dataclasses import replace

from laststep_common.formats import done_files
from laststep_sidecar.context import Context
from laststep_sidecar.coordinator.checkpoints import leftovers, retention
from laststep_sidecar.coordinator.checkpoints.resume import MAX_TOLD, best_for_ranks, commit_key
from laststep_sidecar.stopwatch import Stopwatch
from laststep_sidecar.storage.repository import Repository, with_done_files
from laststep_sidecar.worker.verifier import confirmed_damage, findings_of
from laststep_store.schema.record_cache import Transaction
from laststep_store.schema.records import Attempt, CheckpointState, Commit, VerifyRequest

AUDIT_PATIENCE_SECONDS = 60.0


class GarbageCollector:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._trouble = Stopwatch()
        self._swept_for: tuple[str, int] | None = None
        """When this process last looked for leftovers: the attempt, and the saves settled."""

    async def tidy(self) -> None:
        context = self._context
        attempt, checkpoint_state = context.worker.active, context.records.checkpoint_state
        if not (
            attempt and attempt.stage != "ended" and checkpoint_state and checkpoint_state.ready
        ):
            return
        if attempt.policy.path is None:
            return
        repository = context.open_repository(attempt.policy.path)
        recently_failed = any(outcome.error for outcome in checkpoint_state.outcomes)
        if self._swept_for != (
            moment := (attempt.token, checkpoint_state.settled if recently_failed else 0)
        ):
            context.leftovers += await leftovers.find_forgotten(
                context, checkpoint_state, repository
            )
            self._swept_for = moment
        # One folder that cannot be deleted must not keep retention from making room.
        failure = await leftovers.sweep(context, attempt.token, repository)
        if context.shows(checkpoint_state):
            await self._advance(attempt, checkpoint_state, repository)
        if failure:
            raise failure

    async def _advance(
        self, attempt: Attempt, checkpoint_state: CheckpointState, repository: Repository
    ) -> None:
        if transaction := self._arrange_audit(checkpoint_state):
            await transaction.commit(self._context.store)
        elif checkpoint_state.inspection:
            try:
                await self._conclude(
                    attempt, checkpoint_state, checkpoint_state.inspection, repository
                )
            except OSError:  # on a full disk, the checksums need the room
                await self._delete_expired(attempt, checkpoint_state, repository)
                raise
        elif checkpoint_state.tidied < checkpoint_state.settled:
            await self._take_next_step(attempt, checkpoint_state, repository)

    def _arrange_audit(self, checkpoint_state: CheckpointState) -> Transaction | None:
        """Ranks wait for it. So it goes ahead of missing checksums, and does not try for ever."""
        context, name = self._context, checkpoint_state.unaudited_best
        reports = context.records.member_reports() if name else []
        wanted = any(name in report.wants for report in reports)
        troubled = wanted and any(report.storage_error for report in reports)
        lasted = self._trouble.read(
            (checkpoint_state.token, name, troubled), context.clock.monotonic()
        )
        if not (wanted and name):
            return None
        if troubled and lasted > AUDIT_PATIENCE_SECONDS:
            return context.amend(checkpoint_state, audited=name, inspection=None)
        commit = context.records.commits.get(name)
        if not (commit and commit.checksummed):
            return None
        audit = VerifyRequest(name, commit.manifest_checksum, verify=False, checksummed=True)
        return (
            None
            if checkpoint_state.inspection == audit
            else context.amend(checkpoint_state, inspection=audit)
        )

    async def _delete_expired(
        self, attempt: Attempt, checkpoint_state: CheckpointState, repository: Repository
    ) -> list[Commit] | None:
        """Apply retention. Returns the checkpoints that stay, or `None` if the attempt is over."""
        context = self._context
        history = context.records.settled_history(checkpoint_state)
        # Until a rollback is made, the checkpoint that the user is after could be any of them.
        rolling_back = attempt.policy.rollback not in (None, checkpoint_state.rollback)
        expired = [] if rolling_back else retention.expired(history, attempt.policy)
        pinned = []
        for commit in expired:
            if await repository.is_pinned(commit.name):
                pinned.append(commit)
                continue
            dropping = context.records.transaction(attempt.token).delete(commit_key(commit.name))
            if not await dropping.commit(context.store):
                return None
            try:
                await repository.remove(commit.name)
            except OSError:  # its record is gone, so retention will not come back to it
                context.leftovers.append(commit.name)
                raise
        return [commit for commit in history if commit not in expired or commit in pinned]

    async def _take_next_step(
        self, attempt: Attempt, checkpoint_state: CheckpointState, repository: Repository
    ) -> None:
        context = self._context
        settled = [commit.name for commit in context.records.settled_history(checkpoint_state)]
        kept = await self._delete_expired(attempt, checkpoint_state, repository)
        if kept is None:
            return
        for name in sorted(with_done_files(await repository.files.folders()).intersection(settled)):
            await repository.files.delete_folder(done_files.folder(name))
        current = context.records.checkpoint_state
        if current is None or current.token != checkpoint_state.token or current.inspection:
            return
        if unchecked := next((commit for commit in kept if not commit.checksummed), None):
            inspection = VerifyRequest(unchecked.name, unchecked.manifest_checksum, False, False)
            await context.amend(current, inspection=inspection).commit(context.store)
        else:
            await context.amend(current, tidied=checkpoint_state.settled).commit(context.store)

    async def _conclude(
        self,
        attempt: Attempt,
        checkpoint_state: CheckpointState,
        inspection: VerifyRequest,
        repository: Repository,
    ) -> None:
        context, name = self._context, inspection.name
        reports = context.records.member_reports()
        findings = findings_of(reports, inspection)
        commit = context.records.commits.get(name)
        damage = await confirmed_damage(repository, inspection, findings)
        if any(each.missing for each in findings) and not (
            damage and context.shows(checkpoint_state)
        ):
            return
        parts = [each.part for each in findings if each.part]
        # One that cannot be read must not keep the newer ones from their checksums.
        troubled = any(report.storage_error for report in reports)
        gives_way = commit is not None and troubled and self._has_newer(checkpoint_state, commit)
        if damage:
            told = (*checkpoint_state.set_aside, damage)[-MAX_TOLD:]
            rest = (
                other
                for other in context.records.settled_history(checkpoint_state)
                if other.name != name
            )
            best = best_for_ranks(rest, attempt.policy)
            dropping = context.amend(checkpoint_state, inspection=None, set_aside=told, best=best)
            if await dropping.delete(commit_key(name)).commit(context.store):
                await repository.set_aside(name, damage)
        elif inspection.is_audit:
            if len(findings) == len(attempt.members):
                await context.amend(checkpoint_state, inspection=None, audited=name).commit(
                    context.store
                )
        elif commit and len(findings) == len(attempt.members) and not (parts and gives_way):
            files = (file for each in findings for file in each.files)
            await repository.add_checksums(name, files, parts)
            current = context.records.checkpoint_state
            if (
                current
                and current.token == checkpoint_state.token
                and current.inspection == inspection
            ):
                done = context.amend(current, inspection=None)
                done.put(commit_key(name), replace(commit, checksummed=True))
                await done.commit(context.store)
        elif commit is None or gives_way:
            await context.amend(checkpoint_state, inspection=None).commit(context.store)

    def _has_newer(self, checkpoint_state: CheckpointState, commit: Commit) -> bool:
        settled = self._context.records.settled_history(checkpoint_state)
        return any(other.sequence > commit.sequence for other in settled)
