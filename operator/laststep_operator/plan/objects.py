"""What the plan knows of the world. Times are seconds since the epoch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from laststep_operator.api.placement import GangKind
from laststep_operator.api.spec import TrainingJobSpec
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.api.status_totals import NoticeSource
from laststep_store.schema.keys import JobKey

DEFAULT_LEAD_SECONDS = 30.0

NoticeKind = NoticeSource | Literal["shutdown"]
"""The sort of signal that a notice came from. `shutdown` is a kubelet's graceful node shutdown."""


@dataclass(frozen=True)
class Notice:
    """A sign that a node or a pod is about to go."""

    source: str
    """For people, such as `taint karpenter.sh/disrupted`."""
    hint: bool = False
    """It may come to nothing: worth one save, and no restart."""
    deadline: float | None = None
    lead_seconds: float = DEFAULT_LEAD_SECONDS
    """The time that this source is known to give, for a signal that carries no deadline."""
    urgent: bool = False
    """The job stops at once: someone waits for the capacity, or the deadline is unknown."""
    kind: NoticeKind = "other"
    """The sort of signal that this is. Code branches on this value, and never on `source`."""


@dataclass(frozen=True)
class Node:
    name: str
    ready: bool = True
    notices: tuple[Notice, ...] = ()
    barring_taints: frozenset[str] = frozenset()
    """The keys of its taints that keep pods off, unless they tolerate them."""
    usual_notice_seconds: float = DEFAULT_LEAD_SECONDS
    """What its cloud gives a spot machine."""
    spot: bool = False
    """Its cloud may take it back, so a drain may give no more than `usual_notice_seconds`."""
    heartbeat: float | None = None
    """When its kubelet last renewed its Lease. Looked up only for `Plan.suspect_nodes`."""


@dataclass(frozen=True)
class Termination:
    """How a pod, or its trainer container, ended."""

    disrupted: bool
    """Kubernetes ended or refused it: an eviction, a shutdown, no room on the node."""
    exit_code: int | None = None
    reason: str = ""
    message: str = ""
    shortage: str | None = None
    """The resource that its node ran out of, if the kubelet evicted it for that."""


@dataclass(frozen=True)
class Group:
    """Pods that are admitted together."""

    kind: GangKind
    name: str


@dataclass(frozen=True)
class Claim:
    """Kueue's, on a pod of one of our groups."""

    held: bool = True
    """The pod still has Kueue's finalizer."""
    final: bool = False
    """It tells Kueue that its group is over once all the pods have ended."""


@dataclass(frozen=True)
class Pod:
    name: str
    uid: str
    job_uid: str
    worker: int
    revision: str
    """The `TrainingJobSpec.revision` that it was made from."""
    created: float = 0.0
    node: str | None = None
    ip: str | None = None
    deleting: bool = False
    notices: tuple[Notice, ...] = ()
    termination: Termination | None = None
    finished: bool = False
    """Its phase is Succeeded or Failed: no container runs, and it holds no resources."""
    blocker: str | None = None
    """Why it does not start, in the words of Kubernetes."""
    excluded_nodes: frozenset[str] = frozenset()
    gated: bool = False
    """No scheduler looks at it until a queue, say, lets it through."""
    fallback: str = ""
    """The `Fallback.digest` of the further nodes that it may use."""
    group: Group | None = None
    claim: Claim | None = None
    placed: float | None = None
    """When its kubelet took it."""
    started: float | None = None
    """When the first of its main containers did."""
    deleted: float | None = None
    """When its deletion was asked for, which is when its grace period began."""
    waits_for_volume: bool = False
    """Whether the pod cannot be scheduled because another pod uses its ReadWriteOncePod volume."""


@dataclass(frozen=True)
class Trial:
    """What trying an edited pod spec has shown so far."""

    revision: str
    refusal: str | None = None
    """Why the API server refused a worker pod in a dry run."""
    asked_for_images: bool = False
    """A node has been asked to pull the new images, or the cluster forbids asking."""
    pull_errors: Mapping[str, str] = field(default_factory=dict)
    """The kubelet's words for each image that it failed to pull."""
    pulling_since: float | None = None
    """When the node was asked, as long as it has not pulled every image."""


@dataclass(frozen=True)
class JobView:
    key: JobKey
    uid: str
    generation: int
    spec: TrainingJobSpec
    status: TrainingJobStatus
    refusal: str | None = None
    """What the API server said when it last refused to create one of this job's pods."""
    commands: Mapping[str, str] = field(default_factory=dict)
    """The annotations of `api.commands`, by verb."""
    created: float | None = None
    trial: Trial | None = None
    """The outcome of the last `TryEdit`."""
    store_refusal: str | None = None
    """Why the job's namespace has lost its access to the store, if it has."""
    is_local: bool = False
    """Whether `laststep run` runs it, where no command reaches it."""
    refused_by_quota: bool = False
    """Whether `refusal` came from a ResourceQuota, which the end of another pod may free."""
