"""Reads kubectl's flags that choose a cluster, which may come before or after a command's name."""

from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from laststep_cli.cluster.connection import Connection


def setting(context: typer.Context, name: str) -> str | None:
    """Returns the value of a flag such as `--namespace`, given before or after the subcommand.

    If the flag is in both places, the one after the subcommand wins.
    """
    value: str | None = context.params.get(name) or context.find_root().params.get(name)
    return value


def connect(context: typer.Context) -> "Connection":
    """Returns a connection to the cluster that the command line's flags choose."""
    from laststep_cli.cluster.connection import Connection

    return Connection(*(setting(context, name) for name in ("kubeconfig", "context", "namespace")))
