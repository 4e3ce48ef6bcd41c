"""Provides the shell's completions for job names, namespaces, contexts and columns."""

import contextlib

import typer

from laststep_cli.cluster.options import connect, setting
from laststep_cli.terminal import CommandError


def jobs(context: typer.Context, incomplete: str) -> list[str]:
    """Returns the names of the namespace's TrainingJobs, or none if they cannot be listed."""
    with contextlib.suppress(CommandError):
        pages = connect(context).watch_jobs(until=0, summaries=True)
        return [job["metadata"]["name"] for page in pages for job in page.present]
    return []


def namespaces(context: typer.Context, incomplete: str) -> list[str]:
    """Returns the names of the cluster's namespaces, or none if they cannot be listed."""
    from laststep_cli.cluster.resources import NAMESPACES

    with contextlib.suppress(CommandError):
        return [each["metadata"]["name"] for each in connect(context).items(NAMESPACES)]
    return []


def contexts(context: typer.Context, incomplete: str) -> list[str]:
    """Returns the names of the kubeconfig's contexts, or none if it cannot be read."""
    from laststep_cli.cluster.kubeconfig import context_names

    with contextlib.suppress(CommandError):
        return context_names(setting(context, "kubeconfig"))
    return []


def columns(incomplete: str) -> list[str]:
    """Returns the text typed so far, with its last column name completed in every possible way."""
    from laststep_cli.cluster.listing.columns import NAMES

    done = incomplete[: max(map(incomplete.rfind, ",+-")) + 1]
    return [done + name for name in NAMES]
