"""Converts a Kubeflow PyTorchJob to a TrainingJob.

The models declare the fields that are converted. Any other field is reported as left out.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import Field, field_validator

from laststep_cli.authoring import launching
from laststep_cli.authoring.draft import Draft, Json, Template
from laststep_operator.api.job import parse_as
from laststep_operator.api.template import Open

_REPLICAS = "spec.pytorchReplicaSpecs"
_TRAINER = "pytorch"
_RENDEZVOUS = "laststep makes the rendezvous, anew for each attempt"
_REASONS = {
    **dict.fromkeys(["rdzvPort", "rdzvHost", "rdzvId", "rdzvConf", "standalone"], _RENDEZVOUS),
    "metrics": "nothing scales a TrainingJob by its load",
    "scheduleTimeoutSeconds": "see placementTimeout",
}


class _Replicas(Open):
    """The pods of one role in a PyTorchJob, Master or Worker."""

    replicas: int = Field(1, ge=0)
    restart_policy: str | None = None
    template: Template


class _Elastic(Open):
    """The fields of a PyTorchJob's `elasticPolicy` that the conversion handles."""

    min_replicas: int | None = None
    max_replicas: int | None = None
    max_restarts: int | None = None
    n_proc_per_node: int | None = None
    rdzv_backend: str | None = None


class _Scheduling(Open):
    """The fields of a PyTorchJob's `schedulingPolicy` that the conversion handles."""

    queue: str | None = None
    priority_class: str | None = None


class _RunPolicy(Open):
    """The fields of a PyTorchJob's `runPolicy` that the conversion handles."""

    backoff_limit: int | None = None
    active_deadline_seconds: int | None = None
    ttl_seconds_after_finished: int | None = None
    suspend: bool | None = None
    scheduling_policy: _Scheduling | None = None


class _Spec(Open):
    """The fields of a PyTorchJob's spec that the conversion handles."""

    pytorch_replica_specs: dict[str, _Replicas] = Field(min_length=1)
    nproc_per_node: str | None = None
    elastic_policy: _Elastic = _Elastic()
    run_policy: _RunPolicy = _RunPolicy()

    @field_validator("pytorch_replica_specs")
    @classmethod
    def _check_roles(cls, roles: dict[str, _Replicas]) -> dict[str, _Replicas]:
        if unknown := [role for role in roles if role.lower() not in ("master", "worker")]:
            raise ValueError(f"must have only Master and Worker, not {unknown[0]!r}")
        if not any(role.replicas for role in roles.values()):
            raise ValueError("has no replicas")
        return roles


class _PyTorchJob(Open):
    """A Kubeflow PyTorchJob, of which only the spec is validated."""

    spec: _Spec


def draft(body: Json, entrypoint: list[str]) -> Draft:
    """Converts the PyTorchJob `body` to an unfinished TrainingJob, or raises `InvalidJob`.

    `entrypoint` is the command to use if the training container has none.
    """
    spec = parse_as(_PyTorchJob, body).spec
    roles = {name: role for name, role in spec.pytorch_replica_specs.items() if role.replicas}
    draft = _from_the_workers(roles)
    launching.require_command(draft, entrypoint)
    run, elastic = spec.run_policy, spec.elastic_policy
    workers = sum(role.replicas for role in roles.values())
    draft.set(workers=workers)
    if elastic.min_replicas and elastic.min_replicas < workers:
        if launching.fixes_its_size(draft):
            draft.note("spec.elasticPolicy.minReplicas", "left out: --nnodes fixes the size")
        else:
            draft.set(minWorkers=elastic.min_replicas)
    if (elastic.max_replicas or 0) > workers:
        draft.note("spec.elasticPolicy.maxReplicas", "left out: to grow the job, raise workers")

    count = spec.nproc_per_node or str(elastic.n_proc_per_node or "auto")
    launching.set_ranks(draft, count)
    launching.replace_kubeflow_variables(draft, world_size_counts_pods=not count.isdecimal())

    limits = [limit for limit in (run.backoff_limit, elastic.max_restarts) if limit is not None]
    never = all(role.restart_policy == "Never" for role in roles.values())
    draft.set(
        maxFailures=max(limits, default=0 if never else None),
        activeDeadlineSeconds=run.active_deadline_seconds,
        ttlSecondsAfterFinished=run.ttl_seconds_after_finished,
        suspend=run.suspend or None,
    )
    for name, role in roles.items():
        if role.restart_policy == "ExitCode":
            draft.note(f"{_REPLICAS}.{name}.restartPolicy", "left out: see exitCodes.fatal")
    if run.scheduling_policy:
        _schedule(draft, run.scheduling_policy)
    draft.note_the_rest(spec, _REASONS)
    return draft


def _from_the_workers(roles: dict[str, _Replicas]) -> Draft:
    """Starts the TrainingJob from the pod template of the PyTorchJob's Worker, or else its Master.

    A TrainingJob has only one template, so the user gets a note for each field in which the
    Master's differs from the Worker's.
    """
    *others, name = sorted(roles, key=str.lower)
    template = roles[name].template
    names = [container["name"] for container in template["spec"]["containers"]]
    index = names.index(_TRAINER) if _TRAINER in names else 0
    draft = Draft(template, f"{_REPLICAS}.{name}.template", index)
    for other in others:
        for path in _differences(roles[other].template, template, f"{_REPLICAS}.{other}.template"):
            draft.note(path, f"differs from the {name}'s, which every pod now has")
    return draft


def _differences(one: Any, other: Any, path: str) -> Iterator[str]:
    """Yields the path of each field in which two JSON values differ."""
    if isinstance(one, dict) and isinstance(other, dict):
        for key in one | other:
            yield from _differences(one.get(key), other.get(key), f"{path}.{key}")
    elif path.endswith("ontainers") and one and other and len(one) == len(other):
        for index, pair in enumerate(zip(one, other, strict=True)):
            yield from _differences(*pair, f"{path}[{index}]")
    elif one != other:
        yield path


def _schedule(draft: Draft, policy: _Scheduling) -> None:
    """Converts Kubeflow's scheduling policy to a priority class and a `gang`."""
    if policy.priority_class:
        draft.pod.setdefault("priorityClassName", policy.priority_class)
    if policy.queue:  # Of Kubeflow's gang schedulers, only Volcano reads it.
        draft.set(gang={"kind": "Volcano", "queue": policy.queue})
    else:
        draft.note("spec.runPolicy.schedulingPolicy", "names no gang scheduler: set spec.gang")
