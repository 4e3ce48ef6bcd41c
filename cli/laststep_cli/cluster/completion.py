"""What the shell offers for a job's name, a namespace, a context or a column."""

import contextlib
import os
import shlex
import sys

import typer

from laststep_cli.cluster.options import connect, setting
from laststep_cli.terminal import CommandError


def jobs(context: typer.Context, incomplete: str) -> list[str]:
    with contextlib.suppress(CommandError):
        pages = connect(context).watch_jobs(until=0, summaries=True)
        return [job["metadata"]["name"] for page in pages for job in page.present]
    return []


def namespaces(context: typer.Context, incomplete: str) -> list[str]:
    from laststep_cli.cluster.resources import NAMESPACES

    with contextlib.suppress(CommandError):
        return [each["metadata"]["name"] for each in connect(context).items(NAMESPACES)]
    return []


def contexts(context: typer.Context, incomplete: str) -> list[str]:
    from laststep_cli.cluster.kubeconfig import context_names

    with contextlib.suppress(CommandError):
        return context_names(setting(context, "kubeconfig"))
    return []


def columns(incomplete: str) -> list[str]:
    from laststep_cli.cluster.listing.columns import NAMES

    done = incomplete[: max(map(incomplete.rfind, ",+-")) + 1]
    return [done + name for name in NAMES]


def for_kubectl() -> None:
    """`kubectl_complete-laststep`, which kubectl runs with the words typed so far."""
    from laststep_cli.main import app

    words = sys.argv[1:] or [""]
    os.environ["_LASTSTEP_COMPLETE"] = "complete_bash"
    os.environ["COMP_WORDS"] = shlex.join(["laststep", *words])
    os.environ["COMP_CWORD"] = str(len(words))
    with contextlib.suppress(SystemExit):
        app(args=[], prog_name="laststep")
    # Cobra's directive for the shell's usual ways, which offer files if nothing else fits.
    print(":0")
