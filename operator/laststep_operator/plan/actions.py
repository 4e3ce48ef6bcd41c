"""What the plan asks for. Every action is safe to repeat."""

from dataclasses import dataclass, field
from typing import Literal

from laststep_operator.api.spec import TrainingJobSpec
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan.objects import Group
from laststep_store.schema.record_cache import Transaction


@dataclass(frozen=True)
class CreatePod:
    name: str
    worker: int
    excluded_nodes: frozenset[str] = frozenset()
    disliked_nodes: frozenset[str] = frozenset()
    """To be used only if there is no other."""
    fallback: bool = False
    """It may use the nodes of `spec.fallback` too."""
    group: str = ""
    """The group that it joins, if the job is a gang."""


@dataclass(frozen=True)
class DeletePod:
    name: str
    uid: str
    grace_seconds: int | None = None


@dataclass(frozen=True)
class DeleteJob:
    pass


@dataclass(frozen=True)
class CloseGroup:
    """Tell Kueue, through one of a group's pods, that none of them will be replaced."""

    pod: str
    uid: str


@dataclass(frozen=True)
class DropPod:
    """Remove a pod of Kueue's at once, finalizer and all: no kubelet will say that it has ended."""

    name: str
    uid: str


@dataclass(frozen=True)
class DeleteGroup:
    """Its PodGroup, or its Workload."""

    group: Group


@dataclass(frozen=True)
class TryEdit:
    """Find out whether pods of the job's edited spec could start, and report it in `Job.trial`."""

    name: str
    """The name of the pod that pulls the images."""
    node: str | None
    """The node that is to pull them, if the job has one."""
    images: tuple[tuple[str, str], ...] = ()
    """The field and the name of each image that the edit brings in."""


@dataclass(frozen=True)
class EndTrial:
    """Delete the pod of a `TryEdit`, if there is one."""

    name: str


Action = (
    CreatePod
    | DeletePod
    | DeleteJob
    | CloseGroup
    | DropPod
    | DeleteGroup
    | TryEdit
    | EndTrial
    | Transaction
)


@dataclass(frozen=True)
class Event:
    """Part of the job's story. The plan may repeat it: tell each `key` once."""

    key: str
    reason: str
    message: str
    type: Literal["Normal", "Warning"] = "Normal"
    routine: bool = False
    """Too frequent to be worth a Kubernetes Event."""


@dataclass
class Plan:
    """Carry out `relays`, write `status`, and only if that write succeeds do the rest."""

    status: TrainingJobStatus
    relays: list[Transaction] = field(default_factory=list)
    """Notices on their way to the sidecars. They wait for nothing."""
    actions: list[Action] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    suspect_nodes: set[str] = field(default_factory=set)
    """Nodes whose `heartbeat` the next plan needs."""
    recheck_seconds: float | None = None
    """Plan again this soon, even if nothing changes."""
    pod_spec: TrainingJobSpec | None = None
    """What to make pods from instead of the job's own spec, while an edit is held back."""

    def requeue_within(self, seconds: float | None) -> None:
        """Asks for the next plan in `seconds` at the latest. None asks for nothing."""
        if seconds is not None:
            self.recheck_seconds = min(seconds, self.recheck_seconds or seconds)
