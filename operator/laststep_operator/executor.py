"""Carries out a `Plan`. Only this module orders the plan's writes and handles their failures.

The operator, `laststep run`, the simulator and the plan's tests each supply a `Backend`. This
module awaits nothing but the backend and does not use asyncio, so a test can step it by hand.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from laststep_operator.api.spec import TrainingJobSpec
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan.actions import Action, Event, Plan
from laststep_store.kv.interface import StoreUnavailable
from laststep_store.schema.record_cache import Transaction

RETRY_SECONDS = 1.0
"""How soon a job is reconciled again after a write to the store has failed."""
CONFLICT_RETRY_SECONDS = 0.05
"""How soon a job is reconciled again after its status met a resource version conflict."""


@dataclass(frozen=True)
class Result:
    """The outcome of a reconcile, as in controller-runtime: when to reconcile the job again."""

    requeue_after: float | None = None
    """The seconds until the next reconcile, or `None` to wait until something changes."""

    def no_later_than(self, seconds: float | None) -> "Result":
        """Returns a result that requeues after `seconds`, unless this result requeues sooner."""
        delays = [delay for delay in (self.requeue_after, seconds) if delay is not None]
        return Result(min(delays, default=None))


class StatusNotWritten(Exception):
    """The job's status was not written, so the actions that depend on it must not be taken."""

    def __init__(self, retry_after: float = CONFLICT_RETRY_SECONDS) -> None:
        super().__init__()
        self.retry_after = retry_after


class ActionBackend(ABC):
    """The store and the cluster, real or simulated, on which one job's actions are taken."""

    expected_errors: tuple[type[Exception], ...] = (StoreUnavailable,)
    """The errors of one action after which the following actions are still tried."""

    @abstractmethod
    async def commit(self, transaction: Transaction) -> bool:
        """Commits a transaction to the store, and returns whether its preconditions held."""

    @abstractmethod
    async def apply(self, actions: Sequence[Action], pod_spec: TrainingJobSpec | None) -> Result:
        """Takes actions on the cluster. They are all of one type, which is never `Transaction`.

        New pods are made from `pod_spec`, or from the job's own spec if that is `None`.
        """


class Backend(ActionBackend):
    """The interface through which the executor writes a job's status, Events and actions."""

    async def refine(self, plan: Plan) -> Plan | None:
        """Fetches facts that are not cached, such as kubelets' heartbeats, and plans again.

        Returns the same plan if there was nothing to look up, and `None` if the job is now gone.
        """
        return plan

    @abstractmethod
    async def write_status(self, status: TrainingJobStatus) -> None:
        """Writes the job's status if it has changed. Raises `StatusNotWritten` if it cannot."""

    @abstractmethod
    def record_events(self, events: Sequence[Event]) -> None:
        """Publishes each event whose key it has not published before."""


async def execute(plan: Plan, backend: Backend) -> Result:
    """Carries out a plan, and returns when to reconcile the job again.

    1. Save requests are relayed to the sidecars first, because a notice cannot wait for the API
       server. If the store is unreachable, the other steps are still taken.
    2. The backend may plan again with facts that are too costly to cache.
    3. The status is written. If it is not, the plan was made from an outdated job, and ends here.
    4. Events are recorded, now that the status which they describe is durable.
    5. The actions are taken, as `run_actions` describes.
    """
    relayed = await relay(plan, backend)
    retry_after = None if relayed else RETRY_SECONDS
    if (refined := await backend.refine(plan)) is None:
        return Result(requeue_after=0.0)
    if refined is not plan:
        await relay(refined, backend)
    result = Result(refined.requeue_after_seconds).no_later_than(retry_after)
    try:
        await backend.write_status(refined.status)
    except StatusNotWritten as error:
        return result.no_later_than(error.retry_after)
    backend.record_events(refined.events)
    acted = await run_actions(refined.actions, backend, refined.pod_spec)
    return result.no_later_than(acted.requeue_after)


async def relay(plan: Plan, backend: ActionBackend) -> bool:
    """Writes the plan's save requests to the store, and returns whether all were written."""
    try:
        return all([await backend.commit(transaction) for transaction in plan.relays])
    except StoreUnavailable:
        return False


async def run_actions(
    actions: Sequence[Action], backend: ActionBackend, pod_spec: TrainingJobSpec | None = None
) -> Result:
    """Takes actions in order, and returns when to reconcile the job again.

    A transaction whose preconditions fail shows that the plan saw outdated records, so the
    remaining actions are dropped. An action that raises one of the backend's `expected_errors` does
    not stop the others, so that pods are replaced during an outage of the store. The first such
    error is raised at the end.
    """
    result = Result()
    errors: list[Exception] = []
    for _, group in itertools.groupby(actions, type):
        batch = list(group)
        transactions = [action for action in batch if isinstance(action, Transaction)]
        try:
            for transaction in transactions:
                if not await backend.commit(transaction):
                    return Result(requeue_after=RETRY_SECONDS)
            if not transactions:
                result = result.no_later_than((await backend.apply(batch, pod_spec)).requeue_after)
        except backend.expected_errors as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return result
