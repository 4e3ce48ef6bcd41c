"""Parses a TrainingJob's status. `laststep list` does without this module, to start faster."""

from typing import Any

from laststep_operator.api.status import TrainingJobStatus


def status_of(job: dict[str, Any]) -> TrainingJobStatus:
    """Returns the status of a TrainingJob from the API server, or the defaults if it has none."""
    return TrainingJobStatus.model_validate(job.get("status") or {})
