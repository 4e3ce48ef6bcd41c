"""Holds the unfinished TrainingJob that `laststep convert` builds from a PyTorchJob or a Job."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field

from laststep_operator.api.template import Container, Open, PodMetadata

Json = dict[str, Any]


class _Pod(Open):
    """The fields that the pod spec of a PyTorchJob or Job must have to be converted."""

    containers: list[Container] = Field(min_length=1)
    init_containers: list[Container] = Field([])


class _Template(Open):
    """The fields that the pod template of a PyTorchJob or Job must have to be converted."""

    metadata: PodMetadata | None = None
    spec: _Pod


def _check_template(template: Json) -> Json:
    _Template.model_validate(template, by_name=False)
    return template


Template = Annotated[Json, AfterValidator(_check_template)]
"""A field that holds a pod template, which may still have parts that a TrainingJob refuses."""


@dataclass
class Draft:
    """The spec and the pod template of a TrainingJob being built, with notes for the user."""

    template: Json
    template_field: str
    """The path of the pod template in the job being converted, such as `spec.template`."""
    trainer_index: int = 0
    spec: Json = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """The notes on what could not be converted. Each starts with a field path of the old job."""

    @property
    def pod(self) -> Json:
        """Returns the template's pod spec, which callers edit in place."""
        pod: Json = self.template["spec"]
        return pod

    @property
    def trainer(self) -> Json:
        """Returns the container that runs the training script, which callers edit in place."""
        trainer: Json = self.pod["containers"][self.trainer_index]
        return trainer

    @property
    def trainer_field(self) -> str:
        """Returns the field path of the trainer container in the job being converted."""
        return f"{self.template_field}.spec.containers[{self.trainer_index}]"

    @property
    def command(self) -> list[str]:
        """Returns the trainer's command, followed by its arguments."""
        return [*self.trainer.get("command", []), *self.trainer.get("args", [])]

    @property
    def variables(self) -> dict[str, str]:
        """Returns the trainer's environment variables that have a literal value."""
        return {v["name"]: v["value"] for v in self.trainer.get("env", []) if "value" in v}

    def set(self, **fields: object) -> None:
        """Sets fields of the TrainingJob's spec, skipping those that are given as None."""
        self.spec |= {name: value for name, value in fields.items() if value is not None}

    def note(self, field: str, text: str) -> None:
        """Adds a note for the user about a field of the job being converted."""
        self.notes.append(f"{field}: {text}")

    def note_the_rest(self, spec: BaseModel, reasons: Mapping[str, str]) -> None:
        """Tells the user of each field of the old job's spec that the conversion leaves out.

        Those are the fields that the model of `spec` does not declare. `reasons` holds the
        explanations, by field name.
        """
        for path in _undeclared(spec, "spec"):
            reason = reasons.get(path.rpartition(".")[2], "a TrainingJob has nothing like it")
            self.note(path, f"left out: {reason}")


def _undeclared(value: object, path: str) -> Iterator[str]:
    """Yields the path of each field below `value` that its pydantic model does not declare."""
    if isinstance(value, BaseModel):
        yield from (f"{path}.{name}" for name in value.model_extra or {})
        for name, declared in type(value).model_fields.items():
            yield from _undeclared(getattr(value, name), f"{path}.{declared.alias}")
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _undeclared(item, f"{path}.{name}")
