"""Tells what a job waits for while a save that it needs keeps failing, and how to force it on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from laststep_operator.api.commands import SAVE, STOP
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan import formatting, progress
from laststep_operator.plan.actions import Event
from laststep_operator.plan.preemption import save_requests
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.attempt_lifecycle import Phase
from laststep_store.schema.records import Attempt, Request

_MAX_ERROR_LENGTH = 500


@dataclass(frozen=True)
class _Purpose:
    """Why the job needs a save."""

    key: str
    words: str
    command: str | None = None
    """The command whose `--force` does without the save, if there is one."""


def of_running_job(
    snapshot: JobSnapshot,
    status: TrainingJobStatus,
    attempt: Attempt,
    requests: Mapping[str, Request | None],
) -> str:
    """Returns `status.message` for a job whose attempt goes on."""
    if snapshot.attempt_phase is Phase.ENDING:
        return "stopping the ranks"
    notice = requests[save_requests.NOTICE]
    return _awaited_save(snapshot, status, requests) or _activity(snapshot, attempt, notice)


def _awaited_save(
    snapshot: JobSnapshot, status: TrainingJobStatus, pending: Mapping[str, Request | None]
) -> str | None:
    """Return the status message of a job that needs a save and cannot make one just now."""
    purpose, saving = _purpose(snapshot, pending), status.condition("Saving")
    if purpose is None or saving is None or saving.status != "False":
        return None
    words = f"waiting for {purpose.words}. Saving fails: {saving.message[:_MAX_ERROR_LENGTH]}"
    if purpose.command is None:
        return words
    last = status.last_checkpoint
    loss = f"the steps after {last.step}" if last else "all steps"
    return f"{words}. To give up {loss}, {_how_to_force(snapshot, purpose.command)}"


def events(
    snapshot: JobSnapshot, status: TrainingJobStatus, pending: Mapping[str, Request | None]
) -> Iterator[Event]:
    """Yield one warning for each thing that has to wait."""
    purpose, words = _purpose(snapshot, pending), _awaited_save(snapshot, status, pending)
    if purpose and words and words == status.message:
        key = f"awaited/{status.attempts}/{purpose.key}"
        yield Event(key, "WaitingForSave", f"The job is {words}", "Warning")


def _purpose(snapshot: JobSnapshot, pending: Mapping[str, Request | None]) -> _Purpose | None:
    if change := pending.get(save_requests.SPEC):
        command = "suspend" if change.reason == "suspend" else "restart"
        return _Purpose(change.id, f"a save, as {formatting.some(change.causes)}", command)
    if progress.awaits_final_save(snapshot) or pending.get(STOP):
        return _Purpose("final", "the final save", "stop")
    if notice := pending.get(save_requests.NOTICE):
        return _Purpose(notice.id, f"a save, for {formatting.some(notice.causes)}", "restart")
    if request := pending.get(save_requests.DRILL):
        return _Purpose(request.id, "a save before the fire drill")
    if request := pending.get(SAVE):
        return _Purpose(request.id, "the save that was asked for")
    return None


def _how_to_force(snapshot: JobSnapshot, command: str) -> str:
    job = snapshot.job
    if job.is_local:
        return f"press Ctrl-C {'again' if job.spec.suspend else 'twice'}"
    return f"run `laststep {command} {job.key.name} -n {job.key.namespace} --force`"


def _activity(snapshot: JobSnapshot, attempt: Attempt, notice: Request | None) -> str:
    """The status message of a running job."""
    rounds, checkpoint_state = snapshot.records.rounds, snapshot.records.checkpoint_state
    if rounds and rounds.interruption:
        return f"saving at step {rounds.interruption.step} ({rounds.interruption.reason})"
    if not snapshot.passed_start_barrier:
        if checkpoint_state and checkpoint_state.resume and not checkpoint_state.ready:
            return f"verifying the checkpoint of step {checkpoint_state.resume.step}"
        for position, report in enumerate(snapshot.reports if checkpoint_state is None else ()):
            if report.uploading:
                trouble = f": {report.storage_error[:500]}" if report.storage_error else ""
                worker = attempt.worker_at(position)
                return f"waiting for worker {worker} to upload the last attempt's save{trouble}"
        return f"{formatting.count(attempt.world_size, 'rank')} started"
    activities = {activity for report in snapshot.reports for activity in report.activities}
    if checkpoint_state and checkpoint_state.resume and activities & {"restore", "startup"}:
        return f"restoring step {checkpoint_state.resume.step}"
    if activities == {"done"}:
        return "finishing"
    if notice and not notice.interrupts:
        return "training while a replacement starts"
    size, full = len(attempt.members), snapshot.job.spec.workers
    return f"training on {size} of {full} workers" if size < full else "training"
