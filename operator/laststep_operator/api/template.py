"""Validates the parts of a pod template that laststep reads or cannot work with.

All other fields pass through unchanged, and the API server validates them when a pod is created.
"""

import posixpath
from typing import Annotated, Any

from pydantic import ConfigDict, Field, model_validator

from laststep_operator.api.values import FieldError, Strict

RESERVED_NAME_PREFIX = "laststep-"
RESERVED_DIRECTORY = "/laststep"
STORE_SECRET = "laststep-store"

# Volumes that go with their pod, or that no container can write to.
UNFIT_VOLUME_KINDS = (
    "emptyDir",
    "ephemeral",
    "configMap",
    "secret",
    "downwardAPI",
    "projected",
    "image",
    "gitRepo",
)

# The API server needs these bounds to estimate the cost of the CRD's CEL rules.
MAX_CONTAINERS = 16
MAX_VOLUMES = 64
MAX_PATH_LENGTH = 512

COMMAND_FAULT = "is required: the launcher runs it, and cannot see the image's entrypoint"
RESTART_FAULT = "must be Never: laststep does the restarting"
NODE_NAME_FAULT = "would keep a worker from leaving a lost node: use nodeSelector"
RESERVED_NAME_FAULT = f"names that start with {RESERVED_NAME_PREFIX} are reserved"
USER_FAULT = "is required with runAsNonRoot: the sidecar must run as the trainer's user"

Name = Annotated[
    str,
    Field(min_length=1, max_length=63, description="The name, which must be unique in the pod."),
]


class Open(Strict):
    """A model that validates the fields that it declares, and keeps all others unchecked."""

    model_config = ConfigDict(extra="allow")


class VolumeMount(Open):
    """Mounts one of the pod's volumes in a container."""

    name: Name
    mount_path: str = Field(
        min_length=1,
        max_length=MAX_PATH_LENGTH,
        description="The path in the container at which the volume is mounted.",
    )
    read_only: bool | None = Field(None, description="Whether the volume is mounted read-only.")


class SecurityContext(Open):
    """Holds security settings. The sidecar runs with the trainer's user and group."""

    run_as_user: int | None = Field(None, description="The user id with which the processes run.")
    run_as_group: int | None = Field(None, description="The group id with which the processes run.")
    run_as_non_root: bool | None = Field(
        None,
        description="Whether running as root is refused. If true, `runAsUser` must be set too.",
    )


class Resources(Open):
    """Lists the compute resources of a container."""

    requests: dict[str, Any] | None = Field(
        None, description="The resources that are reserved for the container."
    )
    limits: dict[str, Any] | None = Field(
        None, description="The most resources that the container may use."
    )


class EnvVar(Open):
    """Sets an environment variable in a container."""

    name: str = Field(description="The name of the variable.")
    value: str | None = Field(None, description="The value of the variable. Put numbers in quotes.")


class Container(Open):
    """Describes a container, as in any pod."""

    name: Name
    command: list[str] | None = Field(
        None,
        description="The command to run. The trainer must have one, because laststep cannot see "
        "the image's entrypoint.",
    )
    args: list[str] | None = Field(None, description="The arguments that follow `command`.")
    env: list[EnvVar] | None = Field(None, description="The container's environment variables.")
    resources: Resources | None = None
    restart_policy: str | None = Field(
        None,
        max_length=63,
        description="The container's restart policy. For the trainer, it must be Never or unset.",
    )
    security_context: SecurityContext | None = None
    volume_mounts: list[VolumeMount] | None = Field(
        None, max_length=MAX_VOLUMES, description="The volumes that are mounted in the container."
    )


class VolumeSource(Open):
    """Says where a volume comes from, as in any pod."""

    read_only: bool | None = Field(None, description="Whether the volume is mounted read-only.")


class Volume(Open):
    """Describes a volume of any kind, as in any pod."""

    name: Name
    persistent_volume_claim: VolumeSource | None = None
    nfs: VolumeSource | None = None
    csi: VolumeSource | None = None
    empty_dir: dict[str, Any] | None = Field(
        None, description="A volume of this kind cannot hold checkpoints."
    )
    ephemeral: dict[str, Any] | None = Field(
        None, description="A volume of this kind cannot hold checkpoints."
    )
    config_map: dict[str, Any] | None = Field(
        None, description="A volume of this kind cannot hold checkpoints."
    )
    secret: dict[str, Any] | None = Field(
        None, description="A volume of this kind cannot hold checkpoints."
    )
    downward_api: dict[str, Any] | None = Field(
        None, alias="downwardAPI", description="A volume of this kind cannot hold checkpoints."
    )
    projected: dict[str, Any] | None = Field(
        None, description="A volume of this kind cannot hold checkpoints."
    )
    image: dict[str, Any] | None = Field(
        None, description="A volume of this kind cannot hold checkpoints."
    )
    git_repo: dict[str, Any] | None = Field(
        None, description="A volume of this kind cannot hold checkpoints."
    )


class PodSpec(Open):
    """Describes the worker pods. It is an ordinary pod spec: see `kubectl explain pod.spec`."""

    containers: list[Container] = Field(
        min_length=1,
        max_length=MAX_CONTAINERS,
        description="The pod's containers. The first is the trainer, which runs the script.",
    )
    init_containers: list[Container] | None = Field(
        None,
        max_length=MAX_CONTAINERS,
        description="The pod's init containers. They run after laststep's own have started.",
    )
    volumes: list[Volume] | None = Field(
        None, max_length=MAX_VOLUMES, description="The volumes that the pod's containers can mount."
    )
    security_context: SecurityContext | None = None
    affinity: dict[str, Any] | None = Field(None, description="The pod's scheduling constraints.")
    restart_policy: str | None = Field(
        None, max_length=63, description="The pod's restart policy. It must be Never or unset."
    )
    node_name: str | None = Field(
        None, description="This field is not allowed. Use `nodeSelector` instead."
    )
    hostname: str | None = Field(
        None, description="The pod's host name. It is allowed only in a job with one worker."
    )

    @model_validator(mode="after")
    def _check(self) -> "PodSpec":
        trainer = self.containers[0]
        if not trainer.command:
            raise FieldError("containers[0].command", COMMAND_FAULT)
        for field, policy in [
            ("restartPolicy", self.restart_policy),
            ("containers[0].restartPolicy", trainer.restart_policy),
        ]:
            if policy not in (None, "Never"):
                raise FieldError(field, RESTART_FAULT)
        if self.node_name:
            raise FieldError("nodeName", NODE_NAME_FAULT)
        self._check_names()
        self._check_user()
        return self

    def _check_names(self) -> None:
        """Refuses reserved names and mount paths, and mounts of volumes that do not exist."""
        for field, items in [
            ("containers", self.containers),
            ("initContainers", self.init_containers),
            ("volumes", self.volumes),
        ]:
            for index, item in enumerate[Container | Volume](items or []):
                if item.name.startswith(RESERVED_NAME_PREFIX):
                    raise FieldError(f"{field}[{index}].name", RESERVED_NAME_FAULT)
        volumes = {volume.name for volume in self.volumes or []}
        for index, mount in enumerate(self.containers[0].volume_mounts or []):
            field = f"containers[0].volumeMounts[{index}]"
            if is_within(mount.mount_path, RESERVED_DIRECTORY):
                raise FieldError(f"{field}.mountPath", f"{RESERVED_DIRECTORY} is reserved")
            if mount.name not in volumes:
                raise FieldError(f"{field}.name", f"there is no volume named {mount.name!r}")

    def _check_user(self) -> None:
        """Requires `runAsUser` wherever `runAsNonRoot` applies to the trainer."""
        own = self.containers[0].security_context or SecurityContext()
        pod = self.security_context or SecurityContext()
        non_root = pod.run_as_non_root if own.run_as_non_root is None else own.run_as_non_root
        if non_root and own.run_as_user is None and pod.run_as_user is None:
            raise FieldError(
                f"{'containers[0].' if own.run_as_non_root else ''}securityContext.runAsUser",
                USER_FAULT,
            )


class PodMetadata(Open):
    """Holds the labels and annotations that are copied to every worker pod."""

    labels: dict[str, str] | None = Field(None, description="The labels of every worker pod.")
    annotations: dict[str, str] | None = Field(
        None, description="The annotations of every worker pod."
    )


class PodTemplate(Strict):
    """The template from which worker pods are made. Its first container is the trainer."""

    metadata: PodMetadata | None = None
    spec: PodSpec


def normalise(path: str) -> str:
    """Returns the path as an absolute one, without `.`, `..` or repeated slashes."""
    return posixpath.normpath("/" + path.lstrip("/"))


def is_within(path: str, directory: str) -> bool:
    """Returns whether the path is the directory, or lies below the directory."""
    return (normalise(path) + "/").startswith(normalise(directory).rstrip("/") + "/")


def mount_holding(container: dict[str, Any], path: str) -> dict[str, Any] | None:
    """Returns the innermost of a container's volume mounts that holds `path`, or None."""
    mounts: list[dict[str, Any]] = container.get("volumeMounts", [])
    holding = [mount for mount in mounts if is_within(path, mount["mountPath"])]
    return max(holding, key=lambda mount: len(normalise(mount["mountPath"])), default=None)


def storage_fault(pod_spec: dict[str, Any], path: str) -> str | None:
    """Returns why checkpoints in `path` would not outlive the pod, or None if they would."""
    mount = mount_holding(pod_spec["containers"][0], path)
    if mount is None:
        return f"{path} is on no volume that the trainer mounts, so it would go with the pod"
    volume = next(volume for volume in pod_spec["volumes"] if volume["name"] == mount["name"])
    sources = {kind: source for kind, source in volume.items() if isinstance(source, dict)}
    where = f"{path} is on the volume {volume['name']!r}"
    # Kubernetes makes a volume that names no kind an emptyDir.
    for kind in sources or ["emptyDir"]:
        if kind in UNFIT_VOLUME_KINDS:
            return f"{where}, of kind {kind}, which cannot keep checkpoints beyond the pod's life"
    if any(part.get("readOnly") for part in [mount, *sources.values()]):
        return f"{where}, which is read-only"
    return None
