"""The command line of the commands that need a cluster. Each imports what it needs."""

import time
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laststep_cli.cluster import completion
from laststep_cli.cluster.options import connect
from laststep_cli.terminal import refusals

if TYPE_CHECKING:
    from laststep_cli.cluster.orders import Order, Target

app = typer.Typer()


class Format(StrEnum):
    text = "text"
    json = "json"
    yaml = "yaml"


class ListFormat(StrEnum):
    text = "text"
    wide = "wide"
    name = "name"
    json = "json"
    yaml = "yaml"


def _job_name(text: str) -> str:
    kind, _, name = text.rpartition("/")
    kinds = ("tj", "trainingjob", "trainingjobs")
    return name if kind.lower().removesuffix(".laststep.dev") in kinds else text


Job = Annotated[
    str,
    typer.Argument(
        metavar="JOB", help="Its name.", callback=_job_name, autocompletion=completion.jobs
    ),
]
Namespace = Annotated[
    str | None,
    typer.Option(
        "--namespace",
        "-n",
        metavar="NAME",
        help="The namespace, if not the context's.",
        autocompletion=completion.namespaces,
    ),
]
Context = Annotated[
    str | None,
    typer.Option(
        "--context",
        metavar="NAME",
        help="The kubeconfig's context, if not the current one.",
        autocompletion=completion.contexts,
    ),
]
Kubeconfig = Annotated[
    str | None,
    typer.Option("--kubeconfig", metavar="FILE", help="Instead of $KUBECONFIG, or ~/.kube/config."),
]
_OUTPUT = typer.Option("--output", "-o", help="The format of standard output.")
Wait = Annotated[bool, typer.Option("--wait/--no-wait", help="Wait until it is done.")]
Timeout = Annotated[str, typer.Option(metavar="DURATION", help="How long to wait.")]
Force = Annotated[
    bool,
    typer.Option("--force", help="Do not save. The steps since the last checkpoint are lost."),
]
TIMEOUT = "10m"


@app.command("list")
def list_(
    invocation: typer.Context,
    everywhere: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="In every namespace.")
    ] = False,
    selector: Annotated[
        str | None,
        typer.Option("--selector", "-l", metavar="QUERY", help="Only jobs with these labels."),
    ] = None,
    columns: Annotated[
        str | None,
        typer.Option(
            "--columns",
            "-c",
            metavar="A,B",
            help="Such as name,metric:loss,label:lr. A leading + adds to the usual ones.",
            autocompletion=completion.columns,
        ),
    ] = None,
    sort_by: Annotated[
        str,
        typer.Option(
            metavar="COLUMN",
            help="Any column, shown or not. A leading - reverses the order.",
            autocompletion=completion.columns,
        ),
    ] = "namespace",
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date.")] = False,
    no_headers: Annotated[bool, typer.Option("--no-headers", help="Print only rows.")] = False,
    output: Annotated[ListFormat, _OUTPUT] = ListFormat.text,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """List jobs, with the columns that you choose."""
    from laststep_cli.cluster.columns import Sorting, chosen
    from laststep_cli.cluster.listing import list_jobs

    with refusals():
        shown, order = chosen(columns, output == "wide", everywhere), Sorting.parse(sort_by)
        connection = connect(invocation)
        list_jobs(connection, everywhere, selector, shown, order, output, watch, not no_headers)


@app.command()
def describe(
    invocation: typer.Context,
    job: Job,
    output: Annotated[Format, _OUTPUT] = Format.text,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Say what failed first, what is saved, and what comes next."""
    from laststep_cli.cluster.description import print_description

    with refusals():
        print_description(connect(invocation), job, output)


@app.command()
def logs(
    invocation: typer.Context,
    job: Job,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on through restarts, until the job ends.")
    ] = False,
    worker: Annotated[
        list[int] | None, typer.Option(min=0, metavar="N", help="Only this worker. Repeatable.")
    ] = None,
    attempt: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only this attempt.")
    ] = None,
    tail: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Only each pod's last N lines.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Only lines newer than this.")
    ] = None,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Show the times.")] = False,
    sidecar: Annotated[
        bool, typer.Option("--sidecar", help="The sidecars' lines, not the ranks'.")
    ] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print the output of all ranks and attempts, in order."""
    from laststep_cli.cluster.logs import Wish, show_logs

    wish = Wish(worker or (), attempt, sidecar, tail, since, timestamps, follow)
    with refusals():
        code = show_logs(connect(invocation), job, wish)
    raise typer.Exit(code)


def _give(
    invocation: typer.Context,
    job: str,
    make: "Callable[[Target], Order]",
    wait: bool,
    timeout: str,
    force: bool = False,
) -> None:
    from laststep_cli.cluster import control, orders

    def order(target: "Target") -> "Order":
        return orders.forced(target, make(target)) if force else make(target)

    with refusals():
        control.give(connect(invocation), job, order, wait, timeout)


def _add_plain_order(verb: str, help: str) -> None:
    @app.command(verb, help=help)
    def command(
        invocation: typer.Context,
        job: Job,
        wait: Wait = True,
        timeout: Timeout = TIMEOUT,
        namespace: Namespace = None,
        context: Context = None,
        kubeconfig: Kubeconfig = None,
    ) -> None:
        from laststep_cli.cluster import orders

        _give(invocation, job, getattr(orders, verb), wait, timeout)


def _add_forcible_order(verb: str, help: str) -> None:
    @app.command(verb, help=help)
    def command(
        invocation: typer.Context,
        job: Job,
        force: Force = False,
        wait: Wait = True,
        timeout: Timeout = TIMEOUT,
        namespace: Namespace = None,
        context: Context = None,
        kubeconfig: Kubeconfig = None,
    ) -> None:
        from laststep_cli.cluster import orders

        _give(invocation, job, getattr(orders, verb), wait, timeout, force)


_add_plain_order("save", "Commit a checkpoint now, and train on.")
_add_forcible_order("suspend", "Save, and give up the pods.")
_add_plain_order("resume", "Let a suspended job go on.")
_add_forcible_order("restart", "Save, and start the ranks anew in the same pods.")
_add_plain_order("retry", "Run a failed job again, from its last checkpoint.")


@app.command()
def stop(
    invocation: typer.Context,
    job: Job,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="For status.stopReason.")
    ] = "stopped by hand",
    force: Force = False,
    wait: Wait = True,
    timeout: Timeout = TIMEOUT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Save, and end the loop for good, as job.stop() does."""
    from laststep_cli.cluster import orders

    _give(invocation, job, lambda target: orders.stop(target, reason), wait, timeout, force)


@app.command()
def rollback(
    invocation: typer.Context,
    job: Job,
    step: Annotated[int, typer.Argument(metavar="STEP", min=0, help="A checkpoint's step.")],
    wait: Wait = True,
    timeout: Timeout = TIMEOUT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Go back to an earlier checkpoint. The later ones are kept aside."""
    from laststep_cli.cluster import orders

    _give(invocation, job, lambda target: orders.rollback(target, step), wait, timeout)


@app.command()
def preempt(
    invocation: typer.Context,
    job: Job,
    worker: Annotated[int, typer.Option(min=0, metavar="N", help="The worker to take.")] = 0,
    notice: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="The time it gets, if not what its cloud gives."),
    ] = None,
    wait: Wait = True,
    timeout: Timeout = TIMEOUT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Take one worker of this job away, as a fire drill."""
    from laststep_cli.cluster import control

    with refusals():
        connection = connect(invocation)
        control.give(connection, job, control.drill(connection, worker, notice), wait, timeout)


@app.command()
def report(
    invocation: typer.Context,
    job: Job,
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="The page to write, if not JOB.html.")
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Write a page with the timeline, the loss and the goodput."""
    from laststep_cli.cluster.control import status_of
    from laststep_cli.report.page import write_page

    with refusals():
        connection, file = connect(invocation), file or Path(f"{job}.html")
        status = status_of(connection.job(job))
        write_page(file, f"{connection.namespace}/{job}", status, time.time())
    print(f"Wrote {file}")


@app.command()
def doctor(
    invocation: typer.Context,
    output: Annotated[Format, _OUTPUT] = Format.text,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Check the install, the store and the sources of notices."""
    from laststep_cli.cluster.doctor import examine

    with refusals():
        code = examine(connect(invocation), output)
    raise typer.Exit(code)
