"""The coordinator's duty after commits: missing checksums, retention, sweeping, and audits.

It runs beside the commits, so that no deadline waits for a second read or a slow deletion.
"""

from dataclasses import replace

from laststep_protocol import done_files
from laststep_sidecar.context import Context
from laststep_sidecar.coordinator.checkpoints import leftovers, retention
from laststep_sidecar.coordinator.checkpoints.resume import MAX_TOLD, best_for_ranks, commit_key
from laststep_sidecar.stopwatch import Stopwatch
from laststep_sidecar.storage.repository import Repository, with_done_files
from laststep_sidecar.worker.verifier import confirmed_damage, findings_of
from laststep_store.schema.record_cache import Transaction
from laststep_store.schema.records import Attempt, Commit, Inspection, Ledger

AUDIT_PATIENCE_SECONDS = 60.0


class Upkeep:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._trouble = Stopwatch()
        self._swept_for: tuple[str, int] | None = None
        """When this process last looked for leftovers: the attempt, and the saves settled."""

    async def tidy(self) -> None:
        context = self._context
        attempt, ledger = context.worker.active, context.records.ledger
        if not (attempt and attempt.stage != "ended" and ledger and ledger.ready):
            return
        if attempt.policy.path is None:
            return
        repository = context.open_repository(attempt.policy.path)
        recently_failed = any(outcome.error for outcome in ledger.outcomes)
        if self._swept_for != (moment := (attempt.token, ledger.settled if recently_failed else 0)):
            context.leftovers += await leftovers.find_forgotten(context, ledger, repository)
            self._swept_for = moment
        # One folder that cannot be deleted must not keep retention from making room.
        failure = await leftovers.sweep(context, attempt.token, repository)
        if context.shows(ledger):
            await self._advance(attempt, ledger, repository)
        if failure:
            raise failure

    async def _advance(self, attempt: Attempt, ledger: Ledger, repository: Repository) -> None:
        if transaction := self._arrange_audit(ledger):
            await transaction.commit(self._context.store)
        elif ledger.inspection:
            try:
                await self._conclude(attempt, ledger, ledger.inspection, repository)
            except OSError:  # on a full disk, the checksums need the room
                await self._delete_expired(attempt, ledger, repository)
                raise
        elif ledger.tidied < ledger.settled:
            await self._take_next_step(attempt, ledger, repository)

    def _arrange_audit(self, ledger: Ledger) -> Transaction | None:
        """Ranks wait for it. So it goes ahead of missing checksums, and does not try for ever."""
        context, name = self._context, ledger.unaudited_best
        reports = context.records.member_reports() if name else []
        wanted = any(name in report.wants for report in reports)
        troubled = wanted and any(report.storage_error for report in reports)
        lasted = self._trouble.read((ledger.token, name, troubled), context.clock.monotonic())
        if not (wanted and name):
            return None
        if troubled and lasted > AUDIT_PATIENCE_SECONDS:
            return context.amend(ledger, audited=name, inspection=None)
        commit = context.records.commits.get(name)
        if not (commit and commit.checksummed):
            return None
        audit = Inspection(name, commit.manifest_checksum, verify=False, checksummed=True)
        return None if ledger.inspection == audit else context.amend(ledger, inspection=audit)

    async def _delete_expired(
        self, attempt: Attempt, ledger: Ledger, repository: Repository
    ) -> list[Commit] | None:
        """Apply retention. Returns the checkpoints that stay, or `None` if the attempt is over."""
        context = self._context
        history = context.records.settled_history(ledger)
        # Until a rollback is made, the checkpoint that the user is after could be any of them.
        rolling_back = attempt.policy.rollback not in (None, ledger.rollback)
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
        self, attempt: Attempt, ledger: Ledger, repository: Repository
    ) -> None:
        context = self._context
        settled = [commit.name for commit in context.records.settled_history(ledger)]
        kept = await self._delete_expired(attempt, ledger, repository)
        if kept is None:
            return
        for name in sorted(with_done_files(await repository.files.folders()).intersection(settled)):
            await repository.files.delete_folder(done_files.folder(name))
        current = context.records.ledger
        if current is None or current.token != ledger.token or current.inspection:
            return
        if unchecked := next((commit for commit in kept if not commit.checksummed), None):
            inspection = Inspection(unchecked.name, unchecked.manifest_checksum, False, False)
            await context.amend(current, inspection=inspection).commit(context.store)
        else:
            await context.amend(current, tidied=ledger.settled).commit(context.store)

    async def _conclude(
        self, attempt: Attempt, ledger: Ledger, inspection: Inspection, repository: Repository
    ) -> None:
        context, name = self._context, inspection.name
        reports = context.records.member_reports()
        findings = findings_of(reports, inspection)
        commit = context.records.commits.get(name)
        damage = await confirmed_damage(repository, inspection, findings)
        if any(each.missing for each in findings) and not (damage and context.shows(ledger)):
            return
        parts = [each.part for each in findings if each.part]
        # One that cannot be read must not keep the newer ones from their checksums.
        troubled = any(report.storage_error for report in reports)
        gives_way = commit is not None and troubled and self._has_newer(ledger, commit)
        if damage:
            told = (*ledger.set_aside, damage)[-MAX_TOLD:]
            rest = (
                other for other in context.records.settled_history(ledger) if other.name != name
            )
            best = best_for_ranks(rest, attempt.policy)
            dropping = context.amend(ledger, inspection=None, set_aside=told, best=best)
            if await dropping.delete(commit_key(name)).commit(context.store):
                await repository.set_aside(name, damage)
        elif inspection.is_audit:
            if len(findings) == len(attempt.members):
                await context.amend(ledger, inspection=None, audited=name).commit(context.store)
        elif commit and len(findings) == len(attempt.members) and not (parts and gives_way):
            files = (file for each in findings for file in each.files)
            await repository.add_checksums(name, files, parts)
            current = context.records.ledger
            if current and current.token == ledger.token and current.inspection == inspection:
                done = context.amend(current, inspection=None)
                done.put(commit_key(name), replace(commit, checksummed=True))
                await done.commit(context.store)
        elif commit is None or gives_way:
            await context.amend(ledger, inspection=None).commit(context.store)

    def _has_newer(self, ledger: Ledger, commit: Commit) -> bool:
        settled = self._context.records.settled_history(ledger)
        return any(other.sequence > commit.sequence for other in settled)
