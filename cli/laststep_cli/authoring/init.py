"""Implements `laststep init`, which prints a first manifest for a training script or command."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from laststep_cli.authoring import printing, script_search
from laststep_cli.authoring.draft import Json
from laststep_cli.authoring.script_search import SHELL_SUFFIXES, Findings
from laststep_cli.terminal import CommandError
from laststep_operator.api import launchers
from laststep_operator.api.job import MAX_NAME_LENGTH, parse_job
from laststep_operator.api.names import API_VERSION, KIND
from laststep_store.schema.records import in_object_storage

_VOLUME = "checkpoints"
_SCRIPT_SUFFIXES = (".py", *SHELL_SUFFIXES)
_RANK_COUNT = re.compile(
    r"--(nproc[-_]per[-_]node|num_gpus|num[-_]processes|trainer\.devices)"
    r"[= ]([1-9][0-9]{0,8})(?!\S)"
)


@dataclass(frozen=True)
class InitOptions:
    """The arguments and flags of `laststep init`."""

    program: str
    """A script, or the first word of a command."""
    arguments: list[str]
    name: str | None
    image: str | None
    workers: int
    gpus: int
    checkpoint_path: str
    claim: str
    attach: bool | None
    """The value of `spec.attach`, or None to choose it by the command's source."""


def init(options: InitOptions) -> None:
    """Prints a valid manifest for the command, with comments on what a cluster must provide."""
    command = _command(options.program, options.arguments)
    found = script_search.search(command)
    fits = found.uses_trainer and not found.uses_laststep
    attach = fits if options.attach is None else options.attach
    body = _manifest(options, command, found, attach)
    parse_job(body)
    image = body["spec"]["template"]["spec"]["containers"][0]["image"]
    needs = [f"- the image {image}, with Python 3.10 or later and {_script_of(command)}"]
    if not in_object_storage(options.checkpoint_path):
        needs.append(f"- a ReadWriteMany claim named {options.claim}")
    advice = ["Try it here with `laststep run FILE`. On a cluster it needs:", *needs]
    if attach:
        advice.append("With `attach`, laststep saves and resumes the command's Trainer by itself.")
    elif not found.was_read:
        advice += [
            "The command's source was not found here. If it trains with a Transformers or",
            "Lightning Trainer, set `attach: true`. Otherwise its script must import laststep.",
        ]
    elif not found.uses_laststep:
        advice.append(
            "The script does not import laststep. Until it does, nothing saves its state."
        )
    print(printing.document(body, comments=advice), end="")


def _command(program: str, arguments: list[str]) -> list[str]:
    """Returns the command as it is given, with an interpreter in front if it is only a script."""
    if program.endswith(_SCRIPT_SUFFIXES):
        try:
            Path(program).open("rb").close()
        except OSError as error:
            raise CommandError(f"{program}: {error.strerror}") from None
        return ["python" if program.endswith(".py") else "bash", program, *arguments]
    if not program or (
        Path(program).suffix and Path(program).is_file() and not os.access(program, os.X_OK)
    ):
        raise CommandError(f"{program}: give a .py or a .sh file, or a whole command after --")
    return [program, *arguments]


def _manifest(options: InitOptions, command: list[str], found: Findings, attach: bool) -> Json:
    """Returns the TrainingJob that runs `command`."""
    name = options.name or _name_for(command)
    spec: Json = {"workers": options.workers}
    if (ranks := _ranks_per_worker(found, options.workers)) and ranks != max(options.gpus, 1):
        spec["ranksPerWorker"] = ranks
    starts_ranks = any(launchers.is_launcher(p) or launchers.is_trl(p) for p in found.programs)
    if starts_ranks and not launchers.starts_own_ranks(command, counts_trl=attach):
        spec["launch"] = "PerWorker"
    if attach:
        spec["attach"] = True
    trainer: Json = {
        "name": "trainer",
        "image": options.image or name,
        # A kubelet would read $(NAME) as a variable, and $$ as one dollar.
        "command": [re.sub(r"\$(?=[$(])", "$$", word) for word in command],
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


def _ranks_per_worker(found: Findings, workers: int) -> int | None:
    """Returns the number of ranks in each pod, if a launcher's or LightningCLI's flag has it."""
    for words in found.programs:
        is_trl = launchers.is_trl(words)
        script = next((n for n, word in enumerate(words) if word.endswith(".py")), len(words))
        for flag, count in _RANK_COUNT.findall(" ".join(words)):
            is_launchers = launchers.is_launcher(words) and flag in " ".join(words[:script])
            if is_trl or is_launchers or flag == "trainer.devices":
                # Accelerate counts the processes of all nodes.
                return int(count) // workers if flag.endswith("processes") else int(count)
    return None


def _script_of(command: list[str]) -> str:
    """Returns the command's first script, or else its program."""
    words = [word for words in launchers.programs(command) for word in words] or command
    return next((word for word in words if word.endswith(_SCRIPT_SUFFIXES)), words[0])


def _name_for(command: list[str]) -> str:
    """Returns a job name made of the folder and the file name of the command's script.

    Many scripts are called train.py, and jobs with the same name would share their checkpoints. A
    command without a script is named after the working directory and its program.
    """
    script = Path(_script_of(command))
    folder = script.resolve().parent if script.suffix in _SCRIPT_SUFFIXES else Path.cwd()
    words = f"{folder.name} {script.stem}".lower()
    return "-".join(re.findall("[a-z0-9]+", words))[-MAX_NAME_LENGTH:].strip("-") or "train"
