"""Implements `laststep checkpoints`, which lists and verifies a job's checkpoints."""

import asyncio
import json
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

from rich import filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from laststep_cli.locations import reading, resolve
from laststep_cli.terminal import plain, print_error
from laststep_common.protocol.messages import File
from laststep_operator.api.status import TrainingJobStatus
from laststep_sidecar.storage.backends import parallel
from laststep_sidecar.storage.locations import open_repository
from laststep_sidecar.storage.manifest import MARKER, OWNER, split_location
from laststep_sidecar.storage.repository import Damage, Listing, Repository, Unusable
from laststep_store.schema.records import Commit

_TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"


@dataclass(frozen=True)
class Row:
    """One checkpoint, as the command prints it. The fields are the keys of `-o json`."""

    uuid: str | None
    step: int
    reason: str
    timestamp: str
    directory: str | None
    bytes: int | None
    not_finite: str | None

    @property
    def state(self) -> str:
        """Whether the checkpoint is `durable`, or `protected` and so has no directory yet."""
        return "durable" if self.directory else "protected"


def list_checkpoints(
    path: str | None, status: TrainingJobStatus | None, verify: bool, as_json: bool
) -> int:
    """Prints the checkpoints in a path, in a job's status or in both, and returns the exit code.

    With a `status`, each row has a state. With `verify`, every file in the path is read, and the
    code is 1 if any is damaged.
    """
    problems: list[str] = []
    if path is None:
        durable = _durable_rows(status) if status else []
    else:
        path, only = split_location(resolve(path))
        with reading(path):
            durable, problems = asyncio.run(_gather(path, only, verify))
    rows = _protected_rows(status, durable) + durable if status else durable
    if as_json:
        data = [asdict(row) | ({"state": row.state} if status else {}) for row in rows]
        print(json.dumps(data, indent=2))
    elif rows:
        _print_table(rows, with_state=status is not None)
    else:
        print(f"No checkpoints in {plain(path)}" if path else "The job has no checkpoints")
    for problem in problems:
        print_error(f"damaged: {problem}")
    if verify and durable and not problems and not as_json:
        print("All files are whole.")
    return 1 if verify and problems else 0


def _durable_rows(status: TrainingJobStatus) -> list[Row]:
    """Returns the rows of the last and the best checkpoint in a job's status."""
    named = {each.uuid: each for each in (status.last_checkpoint, status.best_checkpoint) if each}
    return [
        Row(
            each.uuid,
            each.step,
            each.reason,
            each.timestamp.strftime(_TIME_FORMAT),
            each.directory,
            None,
            each.not_finite,
        )
        for each in named.values()
    ]


def _protected_rows(status: TrainingJobStatus, durable: list[Row]) -> list[Row]:
    """Returns the row of a job's protected checkpoint, unless that has become durable."""
    pending = status.pending_checkpoint
    if pending is None or any(row.step >= pending.step for row in durable):
        return []
    timestamp = pending.timestamp.strftime(_TIME_FORMAT)
    return [Row(None, pending.step, pending.reason, timestamp, None, None, None)]


async def _gather(path: str, only: str | None, verify: bool) -> tuple[list[Row], list[str]]:
    """Returns a row for each committed checkpoint, newest first, and the damage that was found.

    `only` names a single checkpoint to look at. If a running job deletes every listed checkpoint
    while they are being read, the path is listed again.
    """
    repository = open_repository(path)
    listing = await repository.scan()
    if only:
        listing = Listing({only: listing.choose(only)})
    for name, why in listing.set_aside.items():
        print_error(f"{name} was set aside: {why}")
    for name in listing.unmarked_and_newer() if verify else ():
        if await repository.is_sealed(name):
            print_error(f"{name} has no {MARKER}, and will not be resumed: is this a bad copy?")
    rows, problems = [], list(listing.damaged.values())
    if verify and not listing.committed:
        if listing.set_aside:
            problems.append("every checkpoint has been set aside")
        elif await repository.files.read(OWNER) is None:
            raise Unusable("no job has kept checkpoints here, so there is nothing to verify")
    for commit in sorted(listing.committed.values(), key=lambda c: c.sequence, reverse=True):
        size, found = await _examine(repository, commit, verify)
        # A running job's retention may have removed it meanwhile.
        if found and not await repository.is_marked(commit.name):
            continue
        problems += found
        timestamp = datetime.fromtimestamp(commit.timestamp, UTC).strftime(_TIME_FORMAT)
        directory = f"{path}/{commit.name}"
        rows.append(
            Row(
                commit.uuid,
                commit.step,
                commit.reason,
                timestamp,
                directory,
                size,
                commit.not_finite,
            )
        )
    all_were_deleted = listing.committed and not rows and not only
    return await _gather(path, only, verify) if all_were_deleted else (rows, problems)


async def _examine(repository: Repository, commit: Commit, verify: bool) -> tuple[int, list[str]]:
    """Returns a checkpoint's size in bytes, and a message for each damaged file."""
    try:
        files = await repository.listing(commit.name, commit.manifest_checksum)
    except Damage as damage:
        return 0, [str(damage)]
    problems = []
    if verify:
        if not commit.checksummed:
            print_error(
                f"{commit.name} has not got all its checksums yet; some files show only size"
            )
        found = await parallel.each(_problem(repository, commit, file) for file in files)
        problems = list(filter(None, found))
    return sum(file.size for file in files), problems


async def _problem(repository: Repository, commit: Commit, file: File) -> str | None:
    """Returns how a checkpoint's file is damaged, or None if the file is intact."""
    try:
        await repository.check(commit.name, file)
    except Damage as damage:
        return str(damage)
    return None


def _print_table(rows: list[Row], with_state: bool) -> None:
    titles = "STEP", *(["STATE"] if with_state else []), "REASON", "TIMESTAMP", "SIZE", "DIRECTORY"
    table = Table(*titles, box=None, pad_edge=False)
    for row in rows:
        cells = (
            str(row.step),
            *([row.state] if with_state else []),
            row.reason,
            row.timestamp,
            "-" if row.bytes is None else filesize.decimal(row.bytes),
            row.directory or "-",
            *([f"NOT FINITE: {row.not_finite}"] if row.not_finite else []),
        )
        table.add_row(*(Text(plain(cell)) for cell in cells))
    # Wide enough that a directory is never folded, and can be copied.
    Console(width=10_000).print(table)
