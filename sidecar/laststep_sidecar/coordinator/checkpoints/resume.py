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
MAX_PROBLEMS_LISTED = 8


def commit_key(name: str) -> str:
    return keys.COMMITS + name


def best_for_ranks(history: Iterable[Commit], policy: Policy) -> Committed | None:
    if (best := best_of(history, policy.best)) is None:
        return None
    return Committed(
        best.uuid, best.name, best.step, best.reason, best.world_size, metrics=best.metrics
    )


class Resumer:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def choose_checkpoint(self) -> None:
        context = self._context
        attempt, state = context.worker.active, context.records.checkpoint_state
        launcher = context.worker.launcher
        # The launcher makes the directory, so that it belongs to the trainer's user.
        if not (attempt and attempt.stage == "running" and launcher and launcher.running):
            return
        if launcher.token != attempt.token or (state and (state.ready or state.fatal)):
            return
        if attempt.policy.path is None:
            opening = context.records.transaction(attempt.token)
            await opening.swap(
                keys.CHECKPOINT_STATE, CheckpointState(attempt.token, 1, ready=True)
            ).commit(context.store)
            return
        repository = context.open_repository(attempt.policy.path)
        if state is None:
            await self._reconcile_with_storage(attempt, repository)
        elif state.inspection is None:
            await self._pick_candidate(attempt, state, repository)
        else:
            await self._check_results(attempt, state, state.inspection, repository)

    async def _reconcile_with_storage(self, attempt: Attempt, repository: Repository) -> None:
        context = self._context
        reports = context.records.member_reports() if repository.stage else []
        if any(report.token != attempt.token or report.uploading for report in reports):
            return  # a surviving worker may be uploading a save that can then be adopted
        fresh = context.records.transaction(attempt.token).unchanged(keys.CHECKPOINT_STATE)
        recorded = dict(context.records.commits)
        knows_the_run = keys.CHECKPOINT_STATE in context.records.raw
        try:
            await repository.claim(context.job, attempt.policy.adopt)
            listing = await repository.survey()
            rollback = await repository.last_rollback()
        except Unusable as error:
            await self._refuse(attempt, fresh, error)
            return
        # The token still holds after the listing, so all that it found is of older attempts.
        if not await fresh.fork().commit(context.store):
            return
        try:
            lost = await _finish_commits(repository, listing, recorded)
            if not await self._adopt(attempt, repository, listing, rollback, fresh):
                return
        except Unusable as error:
            await self._refuse(attempt, fresh, error)
            return
        for name, why in listing.damaged.items():
            await repository.set_aside(name, why)
        first_sequence = 1 + max(
            (c.sequence for c in (*listing.committed.values(), *recorded.values())), default=0
        )
        requested = attempt.policy.rollback
        if (
            requested
            and requested != rollback
            and (later := _after(listing, requested.step)) is not None
        ):
            await repository.roll_back(requested, later)
            rollback = requested
            for name in later:
                del listing.committed[name]
                listing.set_aside[name] = ROLLED_BACK
        stale = [name for name in recorded if name not in listing.committed]
        if (
            requested
        ):  # it may have gone past an adopted save, whose record the mirror does not show yet
            stale += [name for name in listing.set_aside if name not in recorded]
        new = [c for name, c in listing.committed.items() if recorded.get(name) != c]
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
        spared = await _protect_unmarked(repository, listing, knows_the_run)
        blank = CheckpointState(
            attempt.token,
            1,
            first_sequence,
            rollback=rollback,
            spared=spared,
            audited="",
            reads_parts=True,
        )
        state = _initial_state(blank, attempt, listing, lost)
        if state.ready:
            state = replace(state, origin=_origin(attempt, state))
        if await fresh.put(keys.CHECKPOINT_STATE, state).commit(context.store):
            others = sorted(listing.with_done_files.difference(listing.unmarked))
            context.leftovers[:] = [*listing.unmarked, *map(done_files.folder, others)]

    async def _adopt(
        self,
        attempt: Attempt,
        repository: Repository,
        listing: Listing,
        rollback: Rollback | None,
        fresh: Transaction,
    ) -> bool:
        """Commit the last attempt's finished saves. Returns whether this attempt may go on."""
        context = self._context
        newest = max(listing.committed.values(), key=lambda commit: commit.sequence, default=None)
        chosen = adoption.choose(
            await adoption.find(repository, listing), newest, rollback, attempt
        )
        try:
            for save in chosen:
                history = list(listing.committed.values())
                if commit := await adoption.seal(context, attempt, repository, save, history):
                    recording = fresh.fork().put(commit_key(save.name), commit)
                    if not await recording.commit(context.store):
                        return False
                    await repository.mark(commit)
                    listing.unmarked.remove(save.name)
                    listing.committed[save.name] = commit
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # make room for the next try
                for name in sorted(set(listing.unmarked) - {save.name for save in chosen}):
                    if not (await repository.is_sealed(name) or await repository.is_pinned(name)):
                        await leftovers.discard(context, attempt.token, repository, name)
            raise
        return True

    async def _refuse(self, attempt: Attempt, fresh: Transaction, error: Unusable) -> None:
        state = CheckpointState(attempt.token, 1, fatal=unusable(attempt, error))
        await fresh.put(keys.CHECKPOINT_STATE, state).commit(self._context.store)

    async def _pick_candidate(
        self, attempt: Attempt, state: CheckpointState, repository: Repository
    ) -> None:
        context = self._context
        history = context.records.history()
        if not history and not state.set_aside and attempt.policy.init_from:
            await self._pick_init_from(state, attempt.policy.init_from)
            return
        if not history:
            fatal = _none_loads(attempt, state.set_aside)
            await context.amend(state, fatal=fatal).commit(context.store)
            return
        newest = history[0]
        try:
            manifest = await repository.manifest(newest.name, newest.manifest_checksum)
        except Damage as damage:
            await self._set_aside(state, newest.name, str(damage), repository)
            return
        if context.shows(state):
            request = VerifyRequest(newest.name, newest.manifest_checksum, True, newest.checksummed)
            picking = context.amend(
                state, resume=manifest.for_ranks(newest.name), inspection=request
            )
            await picking.commit(context.store)

    async def _pick_init_from(self, state: CheckpointState, source: str) -> None:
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
        if context.shows(state):
            await context.amend(state, **changes).commit(context.store)

    async def _check_results(
        self,
        attempt: Attempt,
        state: CheckpointState,
        request: VerifyRequest,
        repository: Repository,
    ) -> None:
        context = self._context
        results = findings_of(context.records.member_reports(), request)
        source = context.open_repository(request.root) if request.root else repository
        damage = await confirmed_damage(source, request, results)
        if any(each.missing for each in results) and not (damage and context.shows(state)):
            return
        if damage and request.root:
            fatal = _cannot_start(request.root, damage)
            await context.amend(state, fatal=fatal).commit(context.store)
        elif damage:
            await self._set_aside(state, request.name, damage, repository)
        elif len(results) == len(attempt.members):
            best = best_for_ranks(context.records.history(), attempt.policy)
            # Upkeep takes the missing checksums from these same results, with no second read.
            rest = None if request.checksummed or request.root else request
            origin = _origin(attempt, state)
            ready = context.amend(state, ready=True, inspection=rest, best=best, origin=origin)
            await ready.commit(context.store)

    async def _set_aside(
        self, state: CheckpointState, name: str, why: str, repository: Repository
    ) -> None:
        context = self._context
        if not context.shows(state):
            return
        problems = (*state.set_aside, why)[:MAX_PROBLEMS_LISTED]
        fallback = context.amend(state, resume=None, inspection=None, set_aside=problems)
        if await fallback.delete(commit_key(name)).commit(context.store):
            await repository.set_aside(name, why)


def _origin(attempt: Attempt, state: CheckpointState) -> str:
    return origin_of(attempt, state).model_dump_json()


async def _finish_commits(
    repository: Repository, listing: Listing, recorded: dict[str, Commit]
) -> list[str]:
    """Mark what an earlier coordinator committed and did not get to mark. Returns what is lost."""
    newest = max((commit.sequence for commit in listing.committed.values()), default=0)
    lost = []
    for name, commit in recorded.items():
        if name in listing.unmarked:
            listing.unmarked.remove(name)
            try:
                listing.committed[name] = await repository.describe(name, commit.manifest_checksum)
            except Damage as damage:
                listing.damaged[name] = str(damage)
            else:
                await repository.mark(commit)
        elif commit.sequence > newest and name not in {*listing.damaged, *listing.set_aside}:
            lost.append(f"{name} is missing")
    return lost


async def _protect_unmarked(
    repository: Repository, listing: Listing, knows_the_run: bool
) -> tuple[str, ...]:
    """Keep from the sweep what may be a checkpoint that has lost its marker, as in a bad copy."""
    newer, spared = listing.unmarked_and_newer(), []
    for name in list(listing.unmarked):
        if await repository.is_pinned(name):
            listing.unmarked.remove(name)
        elif not knows_the_run and name in newer and await repository.is_sealed(name):
            await repository.pin(name)
            listing.unmarked.remove(name)
            spared.append(name)
    return tuple(spared[:MAX_PROBLEMS_LISTED])


def _after(listing: Listing, step: int) -> list[str] | None:
    """The checkpoints that came after the one of this step; `None` if there is no such one."""
    commits = listing.committed.values()
    target = max((commit.sequence for commit in commits if commit.step == step), default=None)
    return None if target is None else [c.name for c in commits if c.sequence > target]


def _initial_state(
    blank: CheckpointState, attempt: Attempt, listing: Listing, lost: list[str]
) -> CheckpointState:
    problems = (*listing.damaged.values(), *lost)[:MAX_PROBLEMS_LISTED]
    state = replace(blank, set_aside=problems)
    if listing.committed:
        return state
    problems = (*problems, *listing.set_aside.values())
    if problems or attempt.must_resume:
        return replace(state, fatal=_none_loads(attempt, problems))
    return replace(state, ready=attempt.policy.init_from is None)


def _none_loads(attempt: Attempt, problems: tuple[str, ...]) -> str:
    why = "; ".join(problems[:MAX_PROBLEMS_LISTED]) or "they are all gone"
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
