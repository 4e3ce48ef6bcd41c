"""Adapts the pod template of a PyTorchJob or a Job to a TrainingJob."""

import json
import re
from typing import Any

from laststep_cli.authoring.draft import Draft, Json
from laststep_operator.api import template as rules
from laststep_operator.api.names import JOB_LABEL, WORKER_LABEL

WORKER_FIELD = f"metadata.labels['{WORKER_LABEL}']"

_JOB_LABELS = ["job-name", "batch.kubernetes.io/job-name", "training.kubeflow.org/job-name"]
_CONTROLLER_LABELS = {*_JOB_LABELS, "controller-uid", "batch.kubernetes.io/controller-uid"}
_FIELD_PATHS = {
    f"metadata.labels['{label}']": f"metadata.labels['{JOB_LABEL}']" for label in _JOB_LABELS
}
_FIELD_PATHS |= {
    f"metadata.{kind}['batch.kubernetes.io/job-completion-index']": WORKER_FIELD
    for kind in ("labels", "annotations")
}
_GONE_LABEL = re.compile(r"(training\.kubeflow\.org|batch\.kubernetes\.io)/[-a-z]+")
_NO_NAMES = "workers have no DNS names: use $(MASTER_ADDR) and $(MASTER_PORT)"
_PROBE = "there are no ranks to answer it between attempts, and the watchdog finds hangs"


def adapt(draft: Draft, job_name: str) -> Json:
    """Rewrites the pod template of a PyTorchJob or a Job for a TrainingJob, and returns it.

    It moves the training container to the front, and removes the fields that a TrainingJob does not
    allow, such as `nodeName` and liveness probes.
    """
    draft.pod.pop("restartPolicy", None)
    unfit = {"nodeName": f"it {rules.NODE_NAME_FAULT}", "subdomain": _NO_NAMES}
    if draft.spec["workers"] > 1:
        unfit["hostname"] = _NO_NAMES
    _leave_out(draft, draft.pod, f"{draft.template_field}.spec", unfit)
    probes = dict.fromkeys(["livenessProbe", "startupProbe"], _PROBE)
    _leave_out(draft, draft.trainer, draft.trainer_field, probes)
    _leave_out_topology(draft)
    _find_host_names(draft, job_name)

    containers = draft.pod["containers"]
    containers.insert(0, containers.pop(draft.trainer_index))
    pod = _relabelled(draft.pod)
    for label in sorted({match[0] for match in _GONE_LABEL.finditer(json.dumps(pod))}):
        draft.note(draft.template_field, f"uses the label {label}, which the pods no longer have")
    metadata = own_metadata(draft.template.get("metadata", {}))
    return ({"metadata": metadata} if metadata else {}) | {"spec": pod}


def own_metadata(metadata: Json) -> Json:
    """Returns an object's labels and annotations, without those of controllers and kubectl."""
    added = {*_CONTROLLER_LABELS, "kubectl.kubernetes.io/last-applied-configuration"}
    return {
        kind: kept
        for kind in ("labels", "annotations")
        if (kept := {k: v for k, v in metadata.get(kind, {}).items() if k not in added})
    }


def _leave_out(draft: Draft, part: Json, field: str, reasons: dict[str, str]) -> None:
    """Removes fields from a pod spec or a container, and tells the user why each was removed.

    `part` is that object and `field` is its path in the old job. `reasons` maps the name of each
    field to remove to its explanation.
    """
    for name, reason in reasons.items():
        if part.pop(name, None):
            draft.note(f"{field}.{name}", f"left out: {reason}")


def _leave_out_topology(draft: Draft) -> None:
    """Removes MASTER_ADDR and MASTER_PORT from the trainer's `env`, since laststep sets them.

    If they stayed, the kubelet would expand `$(MASTER_ADDR)` in the command to the old value.
    """
    kept: list[Json] = []
    gone: list[str] = []
    for index, variable in enumerate(draft.trainer.get("env", [])):
        name, field = variable["name"], f"{draft.trainer_field}.env[{index}]"
        if name in ("MASTER_ADDR", "MASTER_PORT"):
            gone.append(name)
            draft.note(field, f"left out: laststep sets {name}")
            continue
        if name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            draft.note(field, f"holds only for $({name}): the process gets laststep's {name}")
        if used := [each for each in gone if f"$({each})" in variable.get("value", "")]:
            draft.note(field, f"$({used[0]}) is now expanded only in the command")
        kept.append(variable)
    if gone:
        draft.trainer["env"] = kept


def _find_host_names(draft: Draft, job_name: str) -> None:
    """Notes each use of a pod's DNS name, such as `NAME-master-0`, which workers do not have."""
    host = re.compile(rf"(?<![\w/-]){re.escape(job_name)}(-master|-worker)?-[0-9]+(?![\w/-])")
    for kind in "initContainers", "containers":
        for index, container in enumerate(draft.pod.get(kind) or []):
            for key in "command", "args", "env":
                if found := host.search(json.dumps(container.get(key)).replace("://", " ")):
                    field = f"{draft.template_field}.spec.{kind}[{index}].{key}"
                    draft.note(field, f"names {found[0]}, but {_NO_NAMES}")


def _relabelled(value: Any, key: str = "") -> Any:
    """Returns a copy of a pod spec that refers to laststep's pod labels, not Kubeflow's or a Job's.

    It replaces them in label selectors and in the downward API's field paths. In the recursion,
    `value` is any part of the spec, and `key` is the name of its field.
    """
    if isinstance(value, list):
        return [_relabelled(item) for item in value]
    if isinstance(value, dict):
        if key == "matchLabels":
            return {JOB_LABEL if name in _JOB_LABELS else name: v for name, v in value.items()}
        if "operator" in value and value.get("key") in _JOB_LABELS:
            return value | {"key": JOB_LABEL}
        return {name: _relabelled(item, name) for name, item in value.items()}
    return _FIELD_PATHS.get(value, value) if key == "fieldPath" else value
