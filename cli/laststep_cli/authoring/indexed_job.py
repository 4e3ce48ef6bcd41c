"""Converts a Kubernetes Job with `completionMode: Indexed` to a TrainingJob.

The models declare the fields that are converted. Any other field is reported as left out.
"""

from typing import Any

from pydantic import Field

from laststep_cli.authoring import launching, templates
from laststep_cli.authoring.draft import Draft, Json, Template
from laststep_operator.api.job import parse_as
from laststep_operator.api.template import Open

_INDEX_VARIABLE = "JOB_COMPLETION_INDEX"
_TOGETHER = "the workers succeed, fail and restart together"
_REASONS = dict.fromkeys(["backoffLimitPerIndex", "maxFailedIndexes", "successPolicy"], _TOGETHER)
_EXIT_CODES = {"FailJob": "fatal", "Ignore": "free"}


class _OnExitCodes(Open):
    """The exit codes to which a rule of a Job's pod failure policy applies."""

    container_name: str | None = None
    operator: str
    values: list[int]


class _Rule(Open):
    """One rule of a Job's pod failure policy."""

    action: str
    on_exit_codes: _OnExitCodes | None = None
    on_pod_conditions: list[Json] = Field([])


class _FailurePolicy(Open):
    """A Job's `podFailurePolicy`."""

    rules: list[_Rule] = Field([])


class _Spec(Open):
    """The fields of a Job's spec that are converted, or that a TrainingJob does not need."""

    completions: int = Field(1, ge=1)
    parallelism: int = 1
    backoff_limit: int | None = None
    active_deadline_seconds: int | None = None
    ttl_seconds_after_finished: int | None = None
    suspend: bool | None = None
    pod_failure_policy: _FailurePolicy = _FailurePolicy()
    template: Template
    # How the Job's controller does its work, which the operator does in its own way.
    completion_mode: str
    selector: Any = None
    manual_selector: Any = None
    pod_replacement_policy: Any = None


class _Job(Open):
    """A Kubernetes Job, of which only the spec is validated."""

    spec: _Spec


def draft(body: Json, entrypoint: list[str]) -> Draft:
    """Converts the indexed Job `body` to an unfinished TrainingJob, or raises `InvalidJob`.

    `entrypoint` is the command to use if the training container has none.
    """
    spec = parse_as(_Job, body).spec
    draft = Draft(spec.template, "spec.template")
    draft.set(workers=spec.completions)
    if spec.parallelism < spec.completions:
        draft.note("spec.parallelism", f"left out: all {spec.completions} pods run at once")
    if len(draft.pod["containers"]) > 1:
        draft.note(draft.trainer_field, "is taken for the trainer, since it is the first")
    launching.require_command(draft, entrypoint)
    launching.set_ranks(draft, draft.variables.get("PET_NPROC_PER_NODE", "1"))
    _add_index_variable(draft)
    draft.set(
        maxFailures=spec.backoff_limit,
        activeDeadlineSeconds=spec.active_deadline_seconds,
        ttlSecondsAfterFinished=spec.ttl_seconds_after_finished,
        suspend=spec.suspend or None,
    )
    _classify_exits(draft, spec.pod_failure_policy.rules)
    draft.note_the_rest(spec, _REASONS)
    return draft


def _add_index_variable(draft: Draft) -> None:
    """Sets JOB_COMPLETION_INDEX to the worker's number in every container, as a Job has it."""
    for container in [*draft.pod.get("initContainers", []), *draft.pod["containers"]]:
        env = container.setdefault("env", [])
        if all(variable["name"] != _INDEX_VARIABLE for variable in env):
            source = {"fieldRef": {"fieldPath": templates.WORKER_FIELD}}
            env.append({"name": _INDEX_VARIABLE, "valueFrom": source})


def _classify_exits(draft: Draft, rules: list[_Rule]) -> None:
    """Converts a pod failure policy to `exitCodes`. The first rule that names a code decides."""
    actions: dict[int, str] = {}
    for index, rule in enumerate(rules):
        codes, conditions = rule.on_exit_codes, [c.get("type") for c in rule.on_pod_conditions]
        if (
            codes
            and codes.container_name in (None, draft.trainer["name"])
            and codes.operator == "In"
        ):
            actions = dict.fromkeys(codes.values, rule.action) | actions
        elif (rule.action, conditions) != ("Ignore", ["DisruptionTarget"]):  # As laststep does.
            field = f"spec.podFailurePolicy.rules[{index}]"
            draft.note(field, "left out: exitCodes takes only lists of the trainer's codes")
    lists = {
        kind: listed
        for action, kind in _EXIT_CODES.items()
        if (listed := sorted(code for code in actions if actions[code] == action))
    }
    draft.set(exitCodes=lists or None)
