"""Asks the workers to read a checkpoint, and acts on what they find.

The coordinator puts one `VerifyRequest` at a time into `CheckpointState.inspection`, for one of
three purposes: a resume, missing checksums, or an audit, which verifies the best checkpoint for
`job.best`. Each worker's `Verifier` reads some of the files, and answers with a `VerifyResult` in
its report.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from laststep_sidecar.context import Context
from laststep_sidecar.coordinator.checkpoints.shared import commit_key
from laststep_sidecar.storage.repository import Repository
from laststep_store.schema.records import (
    CheckpointState,
    Commit,
    Report,
    VerifyRequest,
    VerifyResult,
)


def resume_request(commit: Commit, root: str | None = None) -> VerifyRequest:
    """Returns a request to verify a checkpoint before the ranks load it, fetching it if needed.

    `root` is the path of the run that holds the checkpoint, if that is not this job's own path.
    """
    return VerifyRequest(
        commit.name,
        commit.manifest_checksum,
        verify=True,
        checksummed=commit.checksummed,
        root=root,
    )


def download_request(name: str, location: str) -> VerifyRequest:
    """Returns a request to fetch the DCP folder at `location` as `name`, if it is in a bucket."""
    return VerifyRequest(name, "", verify=True, checksummed=True, root=location, is_plain=True)


def gather_request(name: str) -> VerifyRequest:
    """Returns a request to gather and verify a save that is only in pods, for a resume."""
    return VerifyRequest(name, "", verify=True, checksummed=True, in_pods=True)


def checksum_request(commit: Commit) -> VerifyRequest:
    """Returns a request to compute the checksums that a new checkpoint's manifest lacks."""
    return VerifyRequest(commit.name, commit.manifest_checksum, verify=False, checksummed=False)


def audit_request(commit: Commit) -> VerifyRequest:
    """Returns a request that the workers check all of a checkpoint's files against their checksums.

    The coordinator makes it for the best checkpoint, before the ranks load that as `job.best`.
    """
    return VerifyRequest(commit.name, commit.manifest_checksum, verify=False, checksummed=True)


@dataclass(frozen=True)
class Answers:
    """The workers' answers so far to one `VerifyRequest`."""

    results: Sequence[VerifyResult]
    damage: str | None
    """Says what is wrong with the checkpoint, if any worker has found it damaged."""


def results_for(request: VerifyRequest, reports: Sequence[Report]) -> list[VerifyResult]:
    """Returns the results in the workers' `reports` that answer `request`."""
    reported = (report.findings for report in reports)
    return [result for result in reported if result and result.inspection == request]


async def collect_answers(
    context: Context, state: CheckpointState, request: VerifyRequest, repository: Repository
) -> Answers | None:
    """Returns the workers' answers so far to a request to verify or checksum a checkpoint.

    If a worker reports a file as missing that the coordinator can see, the result is `None`, and
    the caller waits. Otherwise one worker's bad mount or stale cache would make every checkpoint in
    turn count as damaged.
    """
    results = results_for(request, context.records.member_reports())
    damage = next((each.damage for each in results if each.damage and not each.missing), None)
    if not (missed := [each for each in results if each.missing]):
        return Answers(results, damage)
    if not damage:
        try:
            visible = await repository.files.sizes(request.name)
        except FileNotFoundError:
            visible = {}
        damage = next((each.damage for each in missed if each.missing not in visible), None)
    return Answers(results, damage) if damage and context.is_current(state) else None


async def quarantine(
    context: Context,
    state: CheckpointState,
    repository: Repository,
    name: str,
    damage: str,
    **changes: Any,
) -> None:
    """Marks a checkpoint as damaged, so that it is never resumed but its files stay for inspection.

    First one transaction deletes its commit record, withdraws the `VerifyRequest`, and sets the
    fields in `changes` on `state`. Only if that succeeds is `damage` written to a file in its
    folder.
    """
    if not context.is_current(state):
        return
    dropping = context.amend(state, inspection=None, **changes).delete(commit_key(name))
    if await dropping.commit(context.store):
        await repository.set_aside(name, damage)
