"""Defines and validates a TrainingJob's `spec`.

The classes' docstrings and the fields' descriptions become the CRD's documentation. The constants
named `*_FAULT` and `*_ADVICE` are error messages that the CRD's CEL rules use too.
"""

import hashlib
import json
import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from laststep_common.protocol.messages import MAX_SECTIONS
from laststep_operator.api import launchers, placement, values
from laststep_operator.api.names import WORKER_LABEL
from laststep_operator.api.template import (
    MAX_PATH_LENGTH,
    PodTemplate,
    mount_holding,
    normalise,
    storage_fault,
)
from laststep_operator.api.values import Duration, FieldError, Quantity, Strict, Wait
from laststep_store.schema.records import in_object_storage

JOB_NAME = "$(JOB_NAME)"
BUCKET_PATTERN = "^(s3|gs|az)://[A-Za-z0-9$][A-Za-z0-9._$()-]*(/|$)"
PATH_ADVICE = "must be an absolute path, or s3://, gs:// or az:// followed by a bucket"
PATH_FAULTS = [
    ("/[.][.]?(/|$)", "must not have . or .. as a part"),
    (r"[\x00-\x1f]| $", "must not hold control characters or end in a space"),
]
VARIABLE_FAULT = f"may hold no variable but {JOB_NAME}"
NO_SOURCE_FAULT = "needs checkpoint.initFrom, from which to take the weights"
UNMOUNTED_FAULT = "is on no volume that the trainer mounts"
EVERY_ADVICE = f"must be auto, never or {values.DURATION_ADVICE}"
HOSTNAME_FAULT = "would be the same in every worker, which then could not tell each other apart"
MIN_WORKERS_FAULT = "must not be above workers"
ALLOWED_WORKERS_FAULT = "must be one of allowedWorkers"
WORKER_VARIABLE_FAULT = (
    f"comes from the label {WORKER_LABEL}, and a spare has no number when its containers start. "
    "Use GROUP_RANK, which every rank gets, or remove spec.spares"
)
ATTACH_FAULT = "needs spec.checkpoint, where the adapter saves"
TPU_FAULT = (
    "must be 1 with TPUs: GKE tells the hosts of a slice about each other only in an indexed Job, "
    "and repairs a slice only as a whole. Use a slice with a single host"
)
MAX_WORKERS = 1024
MAX_SPARES = 128
MAX_RANKS_PER_WORKER = 256

_INT32 = 2**31 - 1
_GPU = re.compile(r".+/gpu|gpu\.intel\.com/(i915|xe)")

ExitCode = Annotated[int, Field(ge=1, le=255)]
WorkerCount = Annotated[int, Field(ge=1, le=MAX_WORKERS)]
Module = Annotated[
    str, Field(max_length=255, pattern="^[A-Za-z_][A-Za-z0-9_]*([.][A-Za-z_][A-Za-z0-9_]*)*$")
]


class Best(Strict):
    """Keeps the checkpoint with the best value of a metric, in addition to the newest ones."""

    metric: str = Field(
        min_length=1,
        max_length=128,
        description="The key of the metric that the script passes to `job.save`, which accepts "
        "keys of up to 63 characters.",
    )
    mode: Literal["min", "max"] = Field(
        "min", description="Whether the lowest (`min`) or the highest (`max`) value is the best."
    )


class Rollback(Strict):
    """Makes the job go back to an earlier checkpoint, once.

    Later checkpoints are set aside, not deleted.
    """

    step: int = Field(ge=0, le=2**53, description="The step of the checkpoint to go back to.")
    id: str = Field(
        "", max_length=63, description="Any text. Change it to go back to the same step again."
    )


class CheckpointSpec(Strict):
    """Says where and how often the job saves. A job without it restarts from the beginning."""

    path: str = Field(
        max_length=MAX_PATH_LENGTH,
        description="Where checkpoints are kept: a directory on a persistent volume that the "
        "trainer mounts, or an s3://, gs:// or az:// URL. It may contain $(JOB_NAME), "
        "and it cannot be changed.",
    )
    every: str = Field(
        "auto",
        max_length=values.MAX_DURATION_LENGTH,
        description="The time between periodic saves: `auto`, `never`, or a duration such as 10m.",
    )
    every_steps: int | None = Field(
        None,
        ge=1,
        le=_INT32,
        description="The job also saves at every multiple of this many steps.",
    )
    keep: int = Field(3, ge=1, le=1000, description="How many of the newest checkpoints to keep.")
    best: Best | None = None
    pinned_steps: list[Annotated[int, Field(ge=0, le=2**53)]] = Field(
        [], max_length=1000, description="The steps whose checkpoints are never deleted."
    )
    rollback: Rollback | None = None
    init_from: str | None = Field(
        None,
        max_length=MAX_PATH_LENGTH,
        description="A checkpoint of another run, that run's checkpoint path to take its newest, "
        "or a folder of `torch.distributed.checkpoint`. The job starts from it while `path` holds "
        "no checkpoint, and never writes to it.",
    )
    init_weights_only: bool = Field(
        False,
        description="Whether the job takes only the model's weights from `initFrom`, and starts at "
        "step 0 with a new optimizer and new data.",
    )
    adopt: bool = Field(
        False,
        description="Whether the job may take over a `path` that belongs to a job with another "
        "name.",
    )
    peer_copies: Literal["Auto", "Always", "Never"] = Field(
        "Auto",
        description="Whether saves go to the pod's memory and to another pod first, and to `path` "
        "afterwards. On a volume, `Auto` does so only for a state whose ranks are known to need "
        "no shared directory, and `Always` for every state. A change applies from the next "
        "attempt.",
    )
    frequent_save_percent: int = Field(
        2,
        ge=0,
        le=50,
        description="The percentage of the training time that frequent saves may cost. They go "
        "only to another pod's memory, so that a node that dies without a notice costs few steps. "
        "There are none with 0, or with `every: never`.",
    )
    rescue: Literal["Auto", "Always", "Never"] = Field(
        "Auto",
        description="Whether the ranks that survive a fault save the last finished step. `Auto` "
        "prepares for that on CPUs, within `frequentSavePercent`. `Always` does so at any cost, "
        "and on GPUs too.",
    )

    @field_validator("path", "init_from")
    @classmethod
    def _check_path(cls, path: str) -> str:
        if not path.startswith("/") and not re.match(BUCKET_PATTERN, path):
            raise ValueError(f"{PATH_ADVICE}, not {path!r}")
        for pattern, fault in PATH_FAULTS:
            if re.search(pattern, path):
                raise ValueError(fault)
        if "$" in path.replace(JOB_NAME, ""):
            raise ValueError(VARIABLE_FAULT)
        return path

    @field_validator("every", mode="before")
    @classmethod
    def _check_every(cls, every: object) -> object:
        if every not in ("auto", "never") and not values.is_duration(every):
            raise ValueError(f"{EVERY_ADVICE}, not {every!r}")
        return every

    @property
    def every_seconds(self) -> float | None:
        """Returns the fixed time between saves, or None if `every` is `auto` or `never`."""
        return None if self.every in ("auto", "never") else values.seconds(self.every)

    @property
    def frequent_budget(self) -> float:
        """Returns the share of the training time that frequent saves may cost."""
        return 0.0 if self.every == "never" else self.frequent_save_percent / 100

    @property
    def has_rescues(self) -> bool:
        """Returns whether the ranks are to prepare for a rescue after each step."""
        return self.rescue == "Always" or (self.rescue == "Auto" and self.frequent_budget > 0)

    @property
    def in_object_storage(self) -> bool:
        """Returns whether `path` or `initFrom` is in a bucket."""
        return any(in_object_storage(path) for path in (self.path, self.init_from) if path)


class Timeouts(Strict):
    """Limits how long a rank may take before it counts as hung.

    Limits that are not set are learned from how long the job has taken so far.
    """

    startup: Duration | None = Field(
        None, description="The longest time from the start of a rank to its first step."
    )
    step: Duration | None = Field(None, description="The longest time that one step may take.")
    save: Duration | None = Field(None, description="The longest time that one save may take.")
    sections: dict[str, Duration] = Field(
        {},
        max_length=MAX_SECTIONS,
        description="The longest time that each `job.section` may take, by the section's name.",
    )

    def by_activity(self) -> dict[str, float]:
        """Returns each set limit in seconds, under a key such as `step` or `section:eval`."""
        given = {"startup": self.startup, "step": self.step, "save": self.save}
        given |= {f"section:{name}": limit for name, limit in self.sections.items()}
        return {activity: values.seconds(limit) for activity, limit in given.items() if limit}


class ExitCodes(Strict):
    """Lists the exit codes of a rank that are not treated as ordinary failures."""

    fatal: list[ExitCode] = Field(
        [], max_length=255, description="The exit codes that fail the job at once, with no restart."
    )
    free: list[ExitCode] = Field(
        [],
        max_length=255,
        description="The exit codes that restart the job without counting toward `maxFailures`.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if both := set(self.fatal) & set(self.free):
            raise FieldError("free", f"{min(both)} cannot be both fatal and free")
        return self


class SidecarResources(Strict):
    """Sets the sidecar's resources. A request or a limit that is given alone is used for both."""

    requests: dict[str, Quantity] = Field(
        {}, description="The resources that are reserved for the sidecar."
    )
    limits: dict[str, Quantity] = Field(
        {}, description="The most resources that the sidecar may use."
    )


class Sidecar(Strict):
    """Configures the sidecar container that laststep adds to each worker pod."""

    resources: SidecarResources | None = None


class TrainingJobSpec(Strict):
    """Describes what the job runs, and how it keeps its progress."""

    workers: int = Field(1, ge=1, le=MAX_WORKERS, description="The number of worker pods.")
    min_workers: WorkerCount | None = Field(
        None,
        description="Makes the job elastic: while some pods are unavailable, it trains on with "
        "fewer workers, down to this many.",
    )
    allowed_workers: list[WorkerCount] = Field(
        [],
        max_length=MAX_WORKERS,
        description="The only numbers of workers with which the job may run.",
    )
    resize_delay: Wait = Field(
        "30s",
        description="How long a pod of an elastic job must be missing before the job shrinks, and "
        "how long it must be back before the job grows.",
    )
    handover_timeout: Wait = Field(
        "5m",
        description="After a preemption notice, the job trains on for at most this long while the "
        "replacement pod starts. With 0s, it saves and stops at once.",
    )
    spares: int = Field(
        0,
        ge=0,
        le=MAX_SPARES,
        description="How many more pods are kept scheduled, started and preloaded. Each takes the "
        "place of any worker that is lost or gets a notice, and is then replaced. A change "
        "restarts the job only under Kueue, whose pod groups have a fixed size.",
    )
    spare_priority_class_name: placement.ObjectName | None = Field(
        None,
        description="The PriorityClass of new spares, in place of the template's. A pod's priority "
        "cannot be changed, so a spare keeps it when it becomes a worker.",
    )
    gang: placement.Gang | None = None
    placement_timeout: Duration = Field(
        "15m",
        description="How long some pods may hold nodes while the job waits for the rest. After "
        "that, the job deletes those pods and tries again later.",
    )
    fallback: placement.Fallback | None = None
    ranks_per_worker: int | None = Field(
        None,
        ge=1,
        le=MAX_RANKS_PER_WORKER,
        description="The number of ranks (training processes) in each pod. The default is the "
        "trainer's GPU limit, or 1 without GPUs. It must be set for GPUs from resource claims, "
        "and for several MIG devices.",
    )
    launch: Literal["PerRank", "PerWorker"] | None = Field(
        None,
        description="PerRank runs the command once for each rank, and PerWorker runs it once in "
        "each pod. The default is PerWorker for torchrun, accelerate, deepspeed and, with "
        "`attach`, trl. Otherwise it is PerRank.",
    )
    attach: bool = Field(
        False,
        description="Whether laststep attaches its adapter to the Transformers or Lightning "
        "Trainer that the command runs, so that the script needs no change. The job fails if the "
        "command trains in any other way.",
    )
    max_failures: int = Field(
        3,
        ge=0,
        le=_INT32,
        description="How many failed attempts the job tolerates. The count starts again whenever "
        "a checkpoint of a later step is committed.",
    )
    suspend: bool = Field(
        False,
        description="If true, the job saves and deletes its pods. It resumes when this is false "
        "again.",
    )
    active_deadline_seconds: int | None = Field(
        None,
        ge=1,
        le=_INT32,
        description="The job fails this many seconds after it was started, or last resumed from "
        "suspension.",
    )
    ttl_seconds_after_finished: int | None = Field(
        None,
        ge=0,
        le=_INT32,
        description="The job is deleted this many seconds after it ends. Its checkpoints are kept.",
    )
    python: str = Field(
        "python3",
        min_length=1,
        max_length=MAX_PATH_LENGTH,
        description="The Python interpreter in the trainer's image that runs laststep's launcher. "
        "It must be version 3.10 or later.",
    )
    notice_signal: Literal["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"] = Field(
        "SIGTERM",
        description="The signal that a preemption notice sends to ranks that never call "
        "`laststep.join`.",
    )
    preload: list[Module] = Field(
        [],
        max_length=64,
        description="The modules that each pod imports once, ahead of time. Ranks are forked with "
        "them already imported, and so restart faster.",
    )
    exit_codes: ExitCodes = ExitCodes()
    timeouts: Timeouts = Timeouts()
    sidecar: Sidecar = Sidecar()
    checkpoint: CheckpointSpec | None = None
    template: dict[str, Any] = Field(description=PodTemplate.__doc__)

    @field_validator("template")
    @classmethod
    def _check_template(cls, template: dict[str, Any]) -> dict[str, Any]:
        PodTemplate.model_validate(template, by_name=False)
        return template

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Validates the rules that involve several fields."""
        pod = self.template["spec"]
        if (self.min_workers or 0) > self.workers:
            raise FieldError("minWorkers", MIN_WORKERS_FAULT)
        if self.allowed_workers and self.workers not in self.allowed_workers:
            raise FieldError("workers", ALLOWED_WORKERS_FAULT)
        if self.in_kueue and (self.min_workers or self.workers) < self.workers:
            raise FieldError("minWorkers", placement.KUEUE_SIZE_FAULT)
        if self.in_kueue and self.fallback:
            raise FieldError("fallback", placement.KUEUE_FALLBACK_FAULT)
        if self.in_kueue and self.spare_priority_class_name:
            raise FieldError("sparePriorityClassName", placement.KUEUE_PRIORITY_FAULT)
        if self.spares and (variable := _worker_variable(pod)):
            raise FieldError(variable, WORKER_VARIABLE_FAULT)
        if self.workers > 1 and pod.get("hostname"):
            raise FieldError("template.spec.hostname", HOSTNAME_FAULT)
        for name, count in gpu_limits(self.trainer).items():
            if not re.fullmatch("[0-9]{1,9}", str(count)):
                raise FieldError(
                    f"template.spec.containers[0].resources.limits.{name}",
                    f"must be a whole number, not {count!r}",
                )
        if self.attach and not self.checkpoint:
            raise FieldError("attach", ATTACH_FAULT)
        if self.ranks > MAX_RANKS_PER_WORKER:
            raise FieldError(
                "ranksPerWorker",
                f"must be at most {MAX_RANKS_PER_WORKER}, and the GPU limit makes it {self.ranks}",
            )
        path, source = self.checkpoint_path(JOB_NAME), self.init_from(JOB_NAME)
        if path and not in_object_storage(path) and (fault := storage_fault(pod, path)):
            raise FieldError("checkpoint.path", fault)
        if source and not in_object_storage(source) and not mount_holding(self.trainer, source):
            raise FieldError("checkpoint.initFrom", f"{source} {UNMOUNTED_FAULT}")
        if self.checkpoint and self.checkpoint.init_weights_only and not source:
            raise FieldError("checkpoint.initWeightsOnly", NO_SOURCE_FAULT)
        return self

    def device_fault(self) -> FieldError | None:
        """Returns why a new job could not use the devices that its trainer asks for, or None."""
        if not self.ranks_per_worker and (devices := _uncounted_gpus(self.trainer)):
            return FieldError(
                "ranksPerWorker",
                f"must be set, since it does not follow from the trainer's {devices}: give the "
                "number of training processes in each pod, which is usually one for each GPU",
            )
        if self.workers > 1 and _lacks_tpu_hosts(self.trainer):
            return FieldError("workers", TPU_FAULT)
        return None

    @property
    def in_kueue(self) -> bool:
        """Returns whether Kueue admits the job's pods."""
        return self.gang is not None and self.gang.kind == "Kueue"

    @property
    def pod_count(self) -> int:
        """Returns how many pods the job has at its full size, with its spares."""
        return self.workers + self.spares

    @property
    def least_workers(self) -> int:
        """Returns the smallest number of workers with which the job may run."""
        least = self.min_workers or self.workers
        return min((size for size in self.allowed_workers if size >= least), default=least)

    @property
    def trainer(self) -> dict[str, Any]:
        """Returns the template's first container, which runs the training script."""
        container: dict[str, Any] = self.template["spec"]["containers"][0]
        return container

    @property
    def command(self) -> list[str]:
        """Returns the trainer's command, followed by its arguments."""
        return [*self.trainer["command"], *self.trainer.get("args", [])]

    @property
    def ranks(self) -> int:
        """Returns the number of ranks in each worker: as given, or one for each GPU, or else 1."""
        return self.ranks_per_worker or sum(map(int, gpu_limits(self.trainer).values())) or 1

    @property
    def per_worker(self) -> bool:
        """Returns whether the command runs once in each pod and starts the ranks itself."""
        if self.launch:
            return self.launch == "PerWorker"
        # Without `attach`, a job with trl keeps the default under which its pods were made.
        return launchers.starts_own_ranks(self.command, counts_trl=self.attach)

    def checkpoint_path(self, job_name: str) -> str | None:
        """Returns `checkpoint.path` with the job's name filled in, or None if there is none."""
        return _expand(self.checkpoint.path, job_name) if self.checkpoint else None

    def init_from(self, job_name: str) -> str | None:
        """Returns `checkpoint.initFrom` with the job's name filled in, or None if there is none."""
        source = self.checkpoint.init_from if self.checkpoint else None
        return _expand(source, job_name) if source else None

    @cached_property
    def revision(self) -> str:
        """Returns a hash of the fields that cannot change without replacing the job's pods.

        A change of `workers` alone keeps the pods. An operator upgrade must not restart jobs, so a
        field that a release adds may enter the hash only when it is set.
        """
        parts = {
            "template": self.template,
            "ranks": self.ranks,
            "perWorker": self.per_worker,
            "python": self.python,
            "preload": self.preload,
            "attach": self.attach,
            # The size of a gang's pod group cannot be changed once the group exists.
            "gang": self.gang and [self.gang.kind, self.gang.queue, self.least_workers],
            "spares": self.in_kueue and self.spares,
            "sidecar": self.sidecar.model_dump(exclude_defaults=True),
            "initFrom": self.checkpoint.init_from if self.checkpoint else None,
            "initWeightsOnly": self.checkpoint and self.checkpoint.init_weights_only,
            "everySteps": self.checkpoint.every_steps if self.checkpoint else None,
        }
        text = json.dumps({key: part for key, part in parts.items() if part}, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:10]

    def model_copy(self, *, update: Any = None, deep: bool = False) -> Self:
        """Returns a copy, as pydantic does, whose `revision` is computed anew."""
        copy = super().model_copy(update=update, deep=deep)
        copy.__dict__.pop("revision", None)  # The cached value is the original's.
        return copy


def gpu_limits(container: dict[str, Any]) -> dict[str, Any]:
    """Returns a container's resource limits for GPUs of any vendor, by resource name."""
    limits = container.get("resources", {}).get("limits", {})
    return {name: count for name, count in limits.items() if _GPU.fullmatch(name)}


def _uncounted_gpus(container: dict[str, Any]) -> str | None:
    """Returns the field by which a container may get several GPUs that no GPU limit counts.

    A claim's devices are known only once it is allocated, and one process can use only one MIG
    device. A claim beside a GPU limit is for something else, such as a network.
    """
    resources = container.get("resources", {})
    if any(map(int, gpu_limits(container).values())):
        return None
    limits = resources.get("limits", {}).items()
    migs = [str(n) for name, n in limits if name.startswith("nvidia.com/mig-") and str(n) != "0"]
    if migs not in ([], ["1"]):
        return "nvidia.com/mig-* limits"
    return "resources.claims" if resources.get("claims") else None


def _lacks_tpu_hosts(container: dict[str, Any]) -> bool:
    """Returns whether a container has TPUs, and does not itself name the hosts of their slice."""
    chips = container.get("resources", {}).get("limits", {}).get("google.com/tpu", 0)
    names = {variable["name"] for variable in container.get("env", [])}
    return str(chips) != "0" and "TPU_WORKER_HOSTNAMES" not in names


def _worker_variable(pod: dict[str, Any]) -> str | None:
    """Returns the field path of an environment variable that holds the pod's worker number."""
    for kind in "containers", "initContainers":
        for index, container in enumerate(pod.get(kind) or []):
            for position, variable in enumerate(container.get("env") or []):
                match variable:
                    case {"valueFrom": {"fieldRef": {"fieldPath": path}}} if (
                        path == f"metadata.labels['{WORKER_LABEL}']"
                    ):
                        return f"template.spec.{kind}[{index}].env[{position}]"
    return None


def _expand(location: str, job_name: str) -> str:
    """Fills the job's name into a path or a bucket URL, and normalises the result."""
    path = location.replace(JOB_NAME, job_name)
    if not in_object_storage(path):
        return normalise(path)
    scheme, _, rest = path.partition("://")
    return f"{scheme}:/{normalise(rest)}"
