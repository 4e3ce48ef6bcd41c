"""Chooses the checkpoint that all ranks resume from, at the start of an attempt.

First the records are made to match the storage. Then the workers verify the newest checkpoint,
while the ranks are still importing. If it is damaged, the next older one is tried.
"""

from dataclasses import replace

from laststep_sidecar.context import Context
from laststep_sidecar.coordinator.checkpoints import verification
from laststep_sidecar.coordinator.checkpoints.catalog import (
    MAX_PROBLEMS_LISTED,
    best_for_ranks,
    none_loads_message,
)
from laststep_sidecar.coordinator.checkpoints.drafts import origin_of
from laststep_sidecar.coordinator.checkpoints.leftovers import Leftovers
from laststep_sidecar.coordinator.checkpoints.reconcile import StorageReconciler
from laststep_sidecar.storage.manifest import split_location
from laststep_sidecar.storage.repository import Damage, Repository, Unusable
from laststep_store.schema import keys
from laststep_store.schema.records import Attempt, CheckpointState, VerifyRequest


class Resumer:
    """Provides the coordinator's task that chooses and verifies the checkpoint to resume from."""

    def __init__(self, context: Context, leftovers: Leftovers) -> None:
        self._context = context
        self._reconciler = StorageReconciler(context, leftovers)

    async def choose_checkpoint(self) -> None:
        """Takes the next step in choosing and verifying the checkpoint to resume from.

        In the end the attempt's `CheckpointState` is `ready`, or has a `fatal` error.
        """
        context = self._context
        attempt, state = context.worker.active, context.records.checkpoint_state
        launcher = context.worker.launcher
        # The launcher makes the directory, so that it belongs to the trainer's user.
        if not (attempt and attempt.stage == "running" and launcher and launcher.running):
            return
        if launcher.token != attempt.token or (state and (state.ready or state.fatal)):
            return
        if attempt.policy.path is None:
            ready = CheckpointState(attempt.token, version=1, ready=True)
            transaction = context.records.transaction(attempt.token)
            await transaction.swap(keys.CHECKPOINT_STATE, ready).commit(context.store)
            return
        repository = context.open_repository(attempt.policy.path)
        if state is None:
            await self._reconciler.reconcile(attempt, repository)
        elif state.inspection is None:
            await self._pick_candidate(attempt, state, repository)
        else:
            await self._check_results(attempt, state, state.inspection, repository)

    async def _pick_candidate(
        self, attempt: Attempt, state: CheckpointState, repository: Repository
    ) -> None:
        """Picks the newest checkpoint to resume from, and asks the workers to verify it.

        A new run picks the checkpoint of `checkpoint.initFrom` instead. If all checkpoints have
        turned out to be damaged, the job fails.
        """
        context = self._context
        history = context.records.history()
        if not history and not state.set_aside and attempt.policy.init_from:
            await self._pick_init_from(state, attempt.policy.init_from)
            return
        if not history:
            fatal = none_loads_message(attempt, state.set_aside)
            await context.amend(state, fatal=fatal).commit(context.store)
            return
        newest = history[0]
        try:
            manifest = await repository.manifest(newest.name, newest.manifest_checksum)
        except Damage as damage:
            await self._fall_back(state, newest.name, str(damage), repository)
            return
        if context.is_current(state):
            request = verification.resume_request(newest)
            picking = context.amend(
                state, resume=manifest.for_ranks(newest.name), inspection=request
            )
            await picking.commit(context.store)

    async def _pick_init_from(self, state: CheckpointState, source: str) -> None:
        """Asks the workers to verify the checkpoint of `checkpoint.initFrom`, for a new run."""
        context = self._context
        root, name = split_location(source)
        try:
            repository = context.open_repository(root)
            commit = (await repository.scan()).choose(name)
            manifest = await repository.manifest(commit.name, commit.manifest_checksum)
        except (Damage, Unusable, FileNotFoundError, NotADirectoryError) as error:
            changes: dict[str, object] = {"fatal": _cannot_start(source, error)}
        else:
            changes = {
                "resume": replace(manifest.for_ranks(commit.name), root=root, end=None, stop=None),
                "inspection": verification.resume_request(commit, root),
            }
        if context.is_current(state):
            await context.amend(state, **changes).commit(context.store)

    async def _check_results(
        self,
        attempt: Attempt,
        state: CheckpointState,
        request: VerifyRequest,
        repository: Repository,
    ) -> None:
        """Lets the ranks resume once all workers have verified the chosen checkpoint.

        If it is damaged, an older one is tried. A damaged `checkpoint.initFrom` fails the job.
        """
        context = self._context
        source = context.open_repository(request.root) if request.root else repository
        if not (answers := await verification.collect_answers(context, state, request, source)):
            return
        damage = answers.damage
        if damage and request.root:
            fatal = _cannot_start(request.root, damage)
            await context.amend(state, fatal=fatal).commit(context.store)
        elif damage:
            await self._fall_back(state, request.name, damage, repository)
        elif len(answers.results) == len(attempt.members):
            best = best_for_ranks(context.records.history(), attempt.policy)
            # Garbage collection takes missing checksums from these results, with no second read.
            rest = None if request.checksummed or request.root else request
            origin = origin_of(attempt, state).model_dump_json()
            ready = context.amend(state, ready=True, inspection=rest, best=best, origin=origin)
            await ready.commit(context.store)

    async def _fall_back(
        self, state: CheckpointState, name: str, damage: str, repository: Repository
    ) -> None:
        """Takes a damaged checkpoint out of the run, so that an older one is tried next."""
        problems = (*state.set_aside, damage)[:MAX_PROBLEMS_LISTED]
        await verification.quarantine(
            self._context, state, repository, name, damage, resume=None, set_aside=problems
        )


def _cannot_start(source: str, why: object) -> str:
    return f"cannot start from checkpoint.initFrom, {source}: {why}"
