"""Words what a local run shows beyond the job's own Events. It does no I/O.

On a cluster, a user would read these things from the job's pods and its status.
"""

from dataclasses import dataclass

from laststep_cli.local.disruptions import Kind, Strike
from laststep_common.formats.naming import frequent_name
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan import formatting
from laststep_operator.plan.actions import Event
from laststep_operator.plan.objects import Pod
from laststep_store.schema.record_cache import RecordCache


@dataclass(frozen=True)
class Loss:
    """What a kill or a freeze has cost."""

    attempt: int
    """The number of the attempt that it ended."""
    step: int
    """The step that the attempt had reached."""
    resumed_step: int
    checkpoint: str | None
    """`frequent` or the reason of the save that was resumed, or None if there was no save."""

    @property
    def event(self) -> Event:
        """Returns the line that tells a user of this loss."""
        lost = self.step - self.resumed_step
        cost = formatting.count(lost, "step") if lost > 0 else "no step"
        resume = f"resumed the {self.checkpoint} save of step {self.resumed_step}"
        how = resume if self.checkpoint else "began again, as nothing had been saved"
        message = f"The loss at step {self.step} cost {cost}: attempt {self.attempt + 1} {how}"
        return Event(f"loss/{self.attempt}", "Loss", message)


def loss(strike: Strike | None, status: TrainingJobStatus, records: RecordCache) -> Loss | None:
    """Returns the cost of the last kill or freeze, once the next attempt has chosen its resume."""
    attempt, state = records.attempt, records.checkpoint_state
    if strike is None or all(kind.is_announced for kind in strike.kinds):
        return None
    if not (attempt and attempt.number == strike.attempt + 1 and state and state.ready):
        return None
    ends = (end.step for end in reversed(status.history) if end.attempt == strike.attempt)
    step = next(ends, strike.step)
    if (resume := state.resume) is None:
        return Loss(strike.attempt, step, 0, None)
    kinds = {
        frequent_name(strike.token, resume.step): "frequent",
        frequent_name(strike.token, resume.step, rescued=True): "rescued",
    }
    return Loss(strike.attempt, step, resume.step, kinds.get(resume.name, resume.reason))


def switch(strike: Strike | None, records: RecordCache) -> Event | None:
    """Returns the line for the end of a handover, once the ranks have agreed on its step."""
    rounds = records.rounds
    if not (strike and Kind.HANDOVER in strike.kinds and rounds and rounds.token == strike.token):
        return None
    if (decision := rounds.interruption) is None:
        return None
    trained = formatting.count(decision.step - strike.step, "step")
    message = f"Switching to the replacement at step {decision.step}, {trained} after the notice"
    return Event(f"switch/{strike.attempt}", "Switch", message)


def new_pod(pod: Pod, status: TrainingJobStatus) -> Event | None:
    """Returns the line for a pod that is starting, or None if it is one of the job's first."""
    if pod.is_spare:
        return Event(f"pod/{pod.uid}", "Spare", f"Starting a spare, on {pod.node}")
    if not status.attempts:
        return None
    message = f"Starting a replacement for worker {pod.worker}, on {pod.node}"
    return Event(f"pod/{pod.uid}", "Replacing", message)


def ready_spares(status: TrainingJobStatus) -> Event | None:
    """Returns the line that says that all spares are ready, which is due after each promotion."""
    if (spares := status.spares) is None or spares.ready < spares.wanted:
        return None
    message = f"{formatting.count(spares.ready, 'spare')} ready"
    return Event(f"spares/{status.totals.promotions}", "Spare", message)
