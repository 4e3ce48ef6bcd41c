"""Says in the status and in an Event which rank the others are waiting for."""

from collections.abc import Iterator

from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan import formatting
from laststep_operator.plan.actions import Event
from laststep_operator.plan.attempt import ends
from laststep_operator.plan.snapshot import JobSnapshot


def message(snapshot: JobSnapshot) -> str | None:
    """Returns the status message of a job whose step is long overdue, and otherwise None."""
    state = snapshot.records.watchdog_state
    return f"stalled: {ends.describe(snapshot, state.stall)}" if state and state.stall else None


def events(snapshot: JobSnapshot, status: TrainingJobStatus) -> Iterator[Event]:
    """Yields the warnings `Stalled`, once in an attempt for each late rank, and `FaultyNode`."""
    state = snapshot.records.watchdog_state
    if status.phase == "Running" and snapshot.attempt and state and (stall := state.stall):
        text = f"No rank makes progress at step {status.step}: {ends.describe(snapshot, stall)}"
        key = f"stalled/{state.token}/{stall.ranks[:1]}/{stall.is_permanent}"
        yield Event(key, "Stalled", text, "Warning")
    end = status.history[-1] if status.history and status.phase != "Running" else None
    if end and end.faulty_nodes:
        text = f"The job will avoid {formatting.some(end.faulty_nodes)}"
        why = f": {end.gpu_error}" if end.gpu_error else ""
        yield Event(f"faulty/{end.attempt}", "FaultyNode", text + why, "Warning")
