"""What each worker verifies and fetches before a resume."""

import itertools
import uuid
import zlib
from collections import Counter
from datetime import UTC, datetime

import pytest

from laststep_common.formats.files import checksum_text
from laststep_common.protocol.messages import File
from laststep_sidecar.storage.locations import open_repository
from laststep_sidecar.storage.manifest import Manifest
from laststep_sidecar.worker.verifier import prepare_resume, to_verify
from laststep_store.schema.records import Attempt
from tests.storage.trainer import names_in


def attempt_of(workers, ranks=1):
    members = tuple(map(str, range(workers)))
    return Attempt("job", 2, "token", "running", members, "same", ranks)


def test_each_file_that_is_loaded_from_storage_is_verified_exactly_once():
    files = [File(f"own-{rank}", 9, "c", rank) for rank in range(4)]
    files += [File(f"shared-{rank}", rank, "c") for rank in range(4)]
    for (workers, ranks), survivors in itertools.product(
        [(1, 4), (2, 2), (4, 1), (3, 1), (3, 2)], [(), (0,), (0, 1)]
    ):
        attempt, verified, spared = attempt_of(workers, ranks), Counter(), set()
        same_shape = attempt.world_size == 4
        for worker in range(workers):
            mine = range(worker * ranks, (worker + 1) * ranks) if worker in survivors else ()
            held = {f"{kind}-{rank}" for kind in ("own", "shared") for rank in mine}
            verified.update(f.name for f in to_verify(files, worker, attempt, same_shape, held))
            if same_shape:  # only then is it known that no other worker loads them
                spared |= {name for name in held if workers == 1 or name.startswith("own")}
        assert verified == Counter(file.name for file in files if file.name not in spared)


@pytest.mark.parametrize(
    ("workers", "fetched"), [(2, ["own-0"]), (1, ["own-0", "own-1"]), (3, ["own-0", "own-1"])]
)
async def test_at_another_size_a_worker_fetches_what_other_ranks_wrote(
    bucket, tmp_path, workers, fetched
):
    identity = str(uuid.uuid5(uuid.NAMESPACE_OID, "sharded"))
    name = f"step-000000001-{identity}"
    files = [File(f"own-{rank}", 1, checksum_text(zlib.crc32(b"x")), rank) for rank in (0, 1)]
    for file in files:
        bucket.write(f"{name}/{file.name}", b"x")
    details = {"sequence": 1, "attempt": 1, "step": 1, "reason": "resize", "world_size": 2}
    manifest = Manifest(
        uuid=identity, timestamp=datetime.now(UTC), revision="same", files=files, **details
    )
    repository = open_repository(bucket.url, str(tmp_path))
    await repository.mark(await repository.seal(name, manifest))

    left = await prepare_resume(repository, name, manifest, files, 0, attempt_of(workers))

    assert (names_in(tmp_path / name), left) == (fetched, [])
