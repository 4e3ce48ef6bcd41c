"""`laststep init`: a first manifest for a script."""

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
    script: Path
    arguments: list[str]
    name: str | None
    image: str | None
    workers: int
    gpus: int
    checkpoint_path: str
    claim: str


def init(options: InitOptions) -> None:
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
    """Half of all scripts are train.py, and jobs of one name would share their checkpoints."""
    words = f"{script.resolve().parent.name} {script.stem}".lower()
    return "-".join(re.findall("[a-z0-9]+", words))[-MAX_NAME_LENGTH:].strip("-") or "train"
