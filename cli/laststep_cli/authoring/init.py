"""Implements `laststep init`, which prints a first manifest for a training script."""

import re
from dataclasses import dataclass
from pathlib import Path

from laststep_cli.authoring import printing
from laststep_cli.authoring.draft import Json
from laststep_cli.terminal import CommandError
from laststep_operator.api import launchers
from laststep_operator.api.job import MAX_NAME_LENGTH, parse_job
from laststep_operator.api.names import API_VERSION, KIND
from laststep_store.schema.records import in_object_storage

_MAX_SCRIPT_BYTES = 2**20
_VOLUME = "checkpoints"


@dataclass(frozen=True)
class InitOptions:
    """The arguments and flags of `laststep init`."""

    script: Path
    arguments: list[str]
    name: str | None
    image: str | None
    workers: int
    gpus: int
    checkpoint_path: str
    claim: str


def init(options: InitOptions) -> None:
    """Prints a valid manifest for the script, with comments on what a cluster must provide."""
    try:
        with options.script.open(errors="replace") as file:
            source = file.read(_MAX_SCRIPT_BYTES)
    except OSError as error:
        raise CommandError(f"{options.script}: {error.strerror}") from None
    body = _manifest(options, source)
    parse_job(body)
    image = body["spec"]["template"]["spec"]["containers"][0]["image"]
    needs = [f"- the image {image}, with Python 3.10 or later and {options.script}"]
    if not in_object_storage(options.checkpoint_path):
        needs.append(f"- a ReadWriteMany claim named {options.claim}")
    advice = ["Try it here with `laststep run FILE`. On a cluster it needs:", *needs]
    if options.script.suffix == ".py" and "laststep" not in source:
        advice.append(
            "The script does not import laststep. Until it does, nothing saves its state."
        )
    print(printing.document(body, comments=advice), end="")


def _manifest(options: InitOptions, source: str) -> Json:
    """Returns the TrainingJob for a script whose text is `source`."""
    name = options.name or _name_for(options.script)
    spec: Json = {"workers": options.workers}
    match options.script.suffix:
        case ".py":
            program = "python"
        case ".sh" | ".bash":
            program = "bash"
            if launchers.starts_own_ranks([program, "-c", source]):
                spec["launch"] = "PerWorker"
        case _:
            raise CommandError(f"{options.script}: the script must be a .py or a .sh file")
    trainer: Json = {
        "name": "trainer",
        "image": options.image or name,
        # A kubelet would read $(NAME) as a variable, and $$ as one dollar.
        "command": [program, re.sub(r"\$(?=[$(])", "$$", str(options.script)), *options.arguments],
    }
    pod: Json = {"containers": [trainer]}
    if options.gpus:
        trainer["resources"] = {"limits": {"nvidia.com/gpu": options.gpus}}
    if options.checkpoint_path.startswith("/"):
        folder = options.checkpoint_path.lstrip("/").partition("/")[0]
        trainer["volumeMounts"] = [{"name": _VOLUME, "mountPath": f"/{folder}"}]
        pod["volumes"] = [{"name": _VOLUME, "persistentVolumeClaim": {"claimName": options.claim}}]
    spec |= {"checkpoint": {"path": options.checkpoint_path}, "template": {"spec": pod}}
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}


def _name_for(script: Path) -> str:
    """Returns a job name made of the script's folder and file name.

    Many scripts are called train.py, and jobs with the same name would share their checkpoints.
    """
    words = f"{script.resolve().parent.name} {script.stem}".lower()
    return "-".join(re.findall("[a-z0-9]+", words))[-MAX_NAME_LENGTH:].strip("-") or "train"
