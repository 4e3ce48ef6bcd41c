"""The coordinator's duty at the start of an attempt: choose one checkpoint for all ranks.

Storage is the truth about the past, and the records are made to match it, so a wiped or restored
store loses nothing. Saves that the last attempt finished and did not commit are adopted. Then the
newest checkpoint is verified, while the ranks are still importing.
"""

import errno
from collections.abc import Iterable
from dataclasses import replace

from laststep_common.formats import done_files
from laststep_common.protocol.messages import Committed
from laststep_sidecar.context import Context
from laststep_sidecar.coordinator.checkpoints import adoption, leftovers
from laststep_sidecar.coordinator.checkpoints.drafts import origin_of
from laststep_sidecar.storage.manifest import ABANDONED, split_location
from laststep_sidecar.storage.repository import ROLLED_BACK, Damage, Listing, Repository, Unusable
from laststep_sidecar.worker.verifier import confirmed_damage, findings_of
from laststep_store.schema import keys
from laststep_store.schema.record_cache import Transaction
from laststep_store.schema.records import (
    Attempt,
    CheckpointState,
    Commit,
    Policy,
    Rollback,
    VerifyRequest,
    best_of,
)

RECORDS_PER_TRANSACTION = 100
MAX_TOLD = 8


def commit_key(name: str) -> str:
    return keys.COMMITS + name


def best_for_ranks(history: Iterable[Commit], policy: Policy) -> Committed | None:
    if (best := best_of(history, policy.best)) is None:
        return None
    return Committed(
        best.uuid, best.name, best.step, best.reason, best.world_size, metrics=best.metrics
    )


class Recovery:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def recover(self) -> None:
        context = self._context
        attempt, checkpoint_state = context.worker.active, context.records.checkpoint_state
        launcher = context.worker.launcher
        # The launcher makes the directory, so that it belongs to the trainer's user.
        if not (attempt and attempt.stage == "running" and launcher and launcher.running):
            return
        if launcher.token != attempt.token or (
            checkpoint_state and (checkpoint_state.ready or checkpoint_state.fatal)
        ):
            return
        if attempt.policy.path is None:
            opening = context.records.transaction(attempt.token)
            await opening.swap(
                keys.CHECKPOINT_STATE, CheckpointState(attempt.token, 1, ready=True)
            ).commit(context.store)
            return
        repository = context.open_repository(attempt.policy.path)
        if checkpoint_state is None:
            await self._open_ledger(attempt, repository)
        elif checkpoint_state.inspection is None:
            await self._nominate(attempt, checkpoint_state, repository)
        else:
            await self._judge(attempt, checkpoint_state, checkpoint_state.inspection, repository)

    async def _open_ledger(self, attempt: Attempt, repository: Repository) -> None:
        context = self._context
        reports = context.records.member_reports() if repository.stage else []
        if any(report.token != attempt.token or report.uploading for report in reports):
            return  # a surviving worker may be uploading a save that can then be adopted
        fresh = context.records.transaction(attempt.token).unchanged(keys.CHECKPOINT_STATE)
        recorded = dict(context.records.commits)
        knows_the_run = keys.CHECKPOINT_STATE in context.records.raw
        try:
            await repository.claim(context.job, attempt.policy.adopt)
            survey = await repository.survey()
            rollback = await repository.last_rollback()
        except Unusable as error:
            await self._refuse(attempt, fresh, error)
            return
        # The token still holds after the survey, so all that it found is of older attempts.
        if not await fresh.fork().commit(context.store):
            return
        try:
            lost = await _finish_commits(repository, survey, recorded)
            if not await self._adopt(attempt, repository, survey, rollback, fresh):
                return
        except Unusable as error:
            await self._refuse(attempt, fresh, error)
            return
        for name, why in survey.damaged.items():
            await repository.set_aside(name, why)
        first_sequence = 1 + max(
            (c.sequence for c in (*survey.committed.values(), *recorded.values())), default=0
        )
        wish = attempt.policy.rollback
        if wish and wish != rollback and (later := _after(survey, wish.step)) is not None:
            await repository.roll_back(wish, later)
            rollback = wish
            for name in later:
                del survey.committed[name]
                survey.set_aside[name] = ROLLED_BACK
        stale = [name for name in recorded if name not in survey.committed]
        if wish:  # it may have gone past an adopted save, whose record the mirror does not show yet
            stale += [name for name in survey.set_aside if name not in recorded]
        new = [c for name, c in survey.committed.items() if recorded.get(name) != c]
        changes: list[str | Commit] = [*new, *stale]
        while batch := changes[:RECORDS_PER_TRANSACTION]:
            del changes[:RECORDS_PER_TRANSACTION]
            transaction = fresh.fork()
            for change in batch:
                if isinstance(change, str):
                    transaction.delete(commit_key(change))
                else:
                    transaction.put(commit_key(change.name), change)
            if not await transaction.commit(context.store):
                return
        spared = await _spare(repository, survey, knows_the_run)
        blank = CheckpointState(
            attempt.token,
            1,
            first_sequence,
            rollback=rollback,
            spared=spared,
            audited="",
            reads_parts=True,
        )
        checkpoint_state = _first_ledger(blank, attempt, survey, lost)
        if checkpoint_state.ready:
            checkpoint_state = replace(checkpoint_state, origin=_origin(attempt, checkpoint_state))
        if await fresh.put(keys.CHECKPOINT_STATE, checkpoint_state).commit(context.store):
            others = sorted(survey.with_done_files.difference(survey.unmarked))
            context.leftovers[:] = [*survey.unmarked, *map(done_files.folder, others)]

    async def _adopt(
        self,
        attempt: Attempt,
        repository: Repository,
        survey: Listing,
        rollback: Rollback | None,
        fresh: Transaction,
    ) -> bool:
        """Commit the last attempt's finished saves. Returns whether this attempt may go on."""
        context = self._context
        newest = max(survey.committed.values(), key=lambda commit: commit.sequence, default=None)
        chosen = adoption.choose(await adoption.find(repository, survey), newest, rollback, attempt)
        try:
            for save in chosen:
                history = list(survey.committed.values())
                if commit := await adoption.seal(context, attempt, repository, save, history):
                    recording = fresh.fork().put(commit_key(save.name), commit)
                    if not await recording.commit(context.store):
                        return False
                    await repository.mark(commit)
                    survey.unmarked.remove(save.name)
                    survey.committed[save.name] = commit
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # make room for the next try
                for name in sorted(set(survey.unmarked) - {save.name for save in chosen}):
                    if not (await repository.is_sealed(name) or await repository.is_pinned(name)):
                        await leftovers.discard(context, attempt.token, repository, name)
            raise
        return True

    async def _refuse(self, attempt: Attempt, fresh: Transaction, error: Unusable) -> None:
        checkpoint_state = CheckpointState(attempt.token, 1, fatal=unusable(attempt, error))
        await fresh.put(keys.CHECKPOINT_STATE, checkpoint_state).commit(self._context.store)

    async def _nominate(
        self, attempt: Attempt, checkpoint_state: CheckpointState, repository: Repository
    ) -> None:
        context = self._context
        history = context.records.history()
        if not history and not checkpoint_state.set_aside and attempt.policy.init_from:
            await self._nominate_foreign(checkpoint_state, attempt.policy.init_from)
            return
        if not history:
            fatal = _none_loads(attempt, checkpoint_state.set_aside)
            await context.amend(checkpoint_state, fatal=fatal).commit(context.store)
            return
        newest = history[0]
        try:
            manifest = await repository.manifest(newest.name, newest.manifest_checksum)
        except Damage as damage:
            await self._set_aside(checkpoint_state, newest.name, str(damage), repository)
            return
        if context.shows(checkpoint_state):
            inspection = VerifyRequest(
                newest.name, newest.manifest_checksum, True, newest.checksummed
            )
            nomination = context.amend(
                checkpoint_state, resume=manifest.for_ranks(newest.name), inspection=inspection
            )
            await nomination.commit(context.store)

    async def _nominate_foreign(self, checkpoint_state: CheckpointState, source: str) -> None:
        """A new run starts from another run's checkpoint, which is only ever read."""
        context = self._context
        root, name = split_location(source)
        try:
            repository = context.open_repository(root)
            commit = (await repository.survey()).choose(name)
            manifest = await repository.manifest(commit.name, commit.manifest_checksum)
        except (Damage, Unusable, FileNotFoundError, NotADirectoryError) as error:
            changes: dict[str, object] = {"fatal": _cannot_start(source, error)}
        else:
            checksum, checksummed = commit.manifest_checksum, commit.checksummed
            changes = {
                "resume": replace(manifest.for_ranks(commit.name), root=root, end=None, stop=None),
                "inspection": VerifyRequest(commit.name, checksum, True, checksummed, root),
            }
        if context.shows(checkpoint_state):
            await context.amend(checkpoint_state, **changes).commit(context.store)

    async def _judge(
        self,
        attempt: Attempt,
        checkpoint_state: CheckpointState,
        inspection: VerifyRequest,
        repository: Repository,
    ) -> None:
        context = self._context
        findings = findings_of(context.records.member_reports(), inspection)
        source = context.open_repository(inspection.root) if inspection.root else repository
        damage = await confirmed_damage(source, inspection, findings)
        if any(each.missing for each in findings) and not (
            damage and context.shows(checkpoint_state)
        ):
            return
        if damage and inspection.root:
            fatal = _cannot_start(inspection.root, damage)
            await context.amend(checkpoint_state, fatal=fatal).commit(context.store)
        elif damage:
            await self._set_aside(checkpoint_state, inspection.name, damage, repository)
        elif len(findings) == len(attempt.members):
            best = best_for_ranks(context.records.history(), attempt.policy)
            # Upkeep takes the missing checksums from these same findings, with no second read.
            rest = None if inspection.checksummed or inspection.root else inspection
            origin = _origin(attempt, checkpoint_state)
            ready = context.amend(
                checkpoint_state, ready=True, inspection=rest, best=best, origin=origin
            )
            await ready.commit(context.store)

    async def _set_aside(
        self, checkpoint_state: CheckpointState, name: str, why: str, repository: Repository
    ) -> None:
        context = self._context
        if not context.shows(checkpoint_state):
            return
        told = (*checkpoint_state.set_aside, why)[:MAX_TOLD]
        fallback = context.amend(checkpoint_state, resume=None, inspection=None, set_aside=told)
        if await fallback.delete(commit_key(name)).commit(context.store):
            await repository.set_aside(name, why)


def _origin(attempt: Attempt, checkpoint_state: CheckpointState) -> str:
    return origin_of(attempt, checkpoint_state).model_dump_json()


async def _finish_commits(
    repository: Repository, survey: Listing, recorded: dict[str, Commit]
) -> list[str]:
    """Mark what an earlier coordinator committed and did not get to mark. Returns what is lost."""
    newest = max((commit.sequence for commit in survey.committed.values()), default=0)
    lost = []
    for name, commit in recorded.items():
        if name in survey.unmarked:
            survey.unmarked.remove(name)
            try:
                survey.committed[name] = await repository.describe(name, commit.manifest_checksum)
            except Damage as damage:
                survey.damaged[name] = str(damage)
            else:
                await repository.mark(commit)
        elif commit.sequence > newest and name not in {*survey.damaged, *survey.set_aside}:
            lost.append(f"{name} is missing")
    return lost


async def _spare(repository: Repository, survey: Listing, knows_the_run: bool) -> tuple[str, ...]:
    """Keep from the sweep what may be a checkpoint that has lost its marker, as in a bad copy."""
    newer, spared = survey.unmarked_and_newer(), []
    for name in list(survey.unmarked):
        if await repository.is_pinned(name):
            survey.unmarked.remove(name)
        elif not knows_the_run and name in newer and await repository.is_sealed(name):
            await repository.pin(name)
            survey.unmarked.remove(name)
            spared.append(name)
    return tuple(spared[:MAX_TOLD])


def _after(survey: Listing, step: int) -> list[str] | None:
    """The checkpoints that came after the one of this step; `None` if there is no such one."""
    commits = survey.committed.values()
    target = max((commit.sequence for commit in commits if commit.step == step), default=None)
    return None if target is None else [c.name for c in commits if c.sequence > target]


def _first_ledger(
    blank: CheckpointState, attempt: Attempt, survey: Listing, lost: list[str]
) -> CheckpointState:
    told = (*survey.damaged.values(), *lost)[:MAX_TOLD]
    checkpoint_state = replace(blank, set_aside=told)
    if survey.committed:
        return checkpoint_state
    problems = (*told, *survey.set_aside.values())
    if problems or attempt.must_resume:
        return replace(checkpoint_state, fatal=_none_loads(attempt, problems))
    return replace(checkpoint_state, ready=attempt.policy.init_from is None)


def _none_loads(attempt: Attempt, problems: tuple[str, ...]) -> str:
    why = "; ".join(problems[:MAX_TOLD]) or "they are all gone"
    if attempt.policy.rollback:
        why += f". To take back what a rollback went past, delete its {ABANDONED}"
    return (
        f"checkpoints were committed to {attempt.policy.path}, but none can be loaded: {why}. "
        f"To start from the beginning, use a new path"
    )


def _cannot_start(source: str, why: object) -> str:
    return f"cannot start from checkpoint.initFrom, {source}: {why}"


def unusable(attempt: Attempt, error: Unusable) -> str:
    return f"cannot use the checkpoint path {attempt.policy.path}: {error}"
