"""Implements `laststep convert`, which rewrites PyTorchJobs and indexed Jobs as TrainingJobs."""

import shlex
from collections.abc import Callable
from pathlib import Path

from laststep_cli import manifests
from laststep_cli.authoring import indexed_job, printing, pytorchjob, templates
from laststep_cli.authoring.draft import Draft, Json
from laststep_cli.terminal import CommandError, print_error
from laststep_operator.api.job import InvalidJob, Metadata, parse_as, parse_job
from laststep_operator.api.names import API_VERSION, KIND
from laststep_operator.api.template import Open
from laststep_operator.api.values import without_nulls

_KUEUE = "kueue.x-k8s.io/"
_QUEUE_LABEL = f"{_KUEUE}queue-name"

_Drafter = Callable[[Json, list[str]], Draft]


class _Named(Open):
    """A Kubernetes object of any kind, of which only the metadata is validated."""

    metadata: Metadata


def convert(source: Path, entrypoint: str, checkpoint_path: str | None) -> None:
    """Prints a manifest with its jobs converted, and its other objects unchanged.

    What could not be converted is noted in comments, and on standard error.
    """
    try:
        words = shlex.split(entrypoint)
    except ValueError as error:
        raise CommandError(f"--entrypoint: {str(error).lower()}") from None
    objects = manifests.read_objects(source)
    if not any(map(_drafter, objects)):
        raise CommandError(
            f"{manifests.name_of(source)}: holds no PyTorchJob, and no Job with "
            "`completionMode: Indexed`"
        )
    texts, notes = [], []
    for found in objects:
        body, own = found.body, list[str]()
        if drafter := _drafter(found):
            body, own = _converted(found, drafter, words, checkpoint_path)
        texts.append(printing.document(body, comments=own))
        notes += [found.locate(note.replace("\n", " ")) for note in own]
    print("---\n".join(texts), end="")
    for note in notes:
        print_error(note)


def _drafter(found: manifests.ManifestObject) -> _Drafter | None:
    """Returns the function that converts this kind of object, or None if there is none."""
    match found.body:
        case {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob"}:
            return pytorchjob.draft
        case {"apiVersion": "batch/v1", "kind": "Job", "spec": {"completionMode": "Indexed"}}:
            return indexed_job.draft
    return None


def _converted(
    found: manifests.ManifestObject,
    drafter: _Drafter,
    entrypoint: list[str],
    checkpoint_path: str | None,
) -> tuple[Json, list[str]]:
    """Converts one PyTorchJob or indexed Job, and returns the TrainingJob with notes for the user.

    The notes say what was left out. `drafter` is the converter for the object's kind. Raises
    `InvalidJob` if the object or the resulting TrainingJob is invalid.
    """
    try:
        given = parse_as(_Named, found.body).metadata
        draft = drafter(without_nulls(found.body), entrypoint)
    except InvalidJob as error:
        raise InvalidJob(found.locate(str(error))) from None
    keys = "name", "generateName", "namespace"
    metadata = {key: value for key in keys if (value := found.body["metadata"].get(key))}
    labels = dict(given.labels)
    if _QUEUE_LABEL in labels:
        _join_queue(draft, {k: labels.pop(k) for k in given.labels if k.startswith(_KUEUE)})
    elif "gang" not in draft.spec and draft.pod.get("schedulerName") == "volcano":
        draft.set(gang={"kind": "Volcano"})
    metadata |= templates.own_metadata({"labels": labels, "annotations": given.annotations})
    if checkpoint_path:
        draft.set(checkpoint={"path": checkpoint_path})
    else:
        draft.note("spec", "has no checkpoint, which laststep.join needs: see --checkpoint-path")
    draft.set(template=templates.adapt(draft, given.name))
    body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": draft.spec}
    try:
        parse_job(body)
    except InvalidJob as error:
        place = found.locate(f"{found.kind} {given.name} would make an invalid {KIND}")
        raise InvalidJob(f"{place}\n{error}") from None
    return body, draft.notes


def _join_queue(draft: Draft, labels: dict[str, str]) -> None:
    """Puts the job in the Kueue queue that its labels name.

    Kueue sees only the pods of a TrainingJob, so Kueue's other labels move to the pod template.
    """
    draft.set(gang={"kind": "Kueue", "queue": labels.pop(_QUEUE_LABEL)})
    draft.template.setdefault("metadata", {}).setdefault("labels", {}).update(labels)
    # Kueue would never resume it.
    draft.spec.pop("suspend", None)
    if draft.spec.pop("minWorkers", None):
        draft.note("spec.elasticPolicy.minReplicas", "left out: Kueue admits a group of one size")
