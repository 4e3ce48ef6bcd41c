"""What each worker verifies and fetches before a resume."""

import itertools
from collections import Counter

import pytest

from laststep_common.protocol.messages import File
from laststep_sidecar.worker.verifier import to_verify
from laststep_store.schema.records import Attempt
from tests.sidecar.rig import until
from tests.storage.test_outages import BucketRig
from tests.storage.trainer import names_in


def attempt_of(workers, ranks=1):
    members = tuple(map(str, range(workers)))
    return Attempt("job", 2, "token", "running", members, "same", ranks)


def test_each_file_that_is_loaded_from_storage_is_verified_exactly_once():
    files = [File(f"own-{rank}", 9, "c", rank) for rank in range(4)]
    files += [File(f"shared-{rank}", rank, "c") for rank in range(4)]
    for workers, ranks in (1, 4), (2, 2), (4, 1), (3, 1), (3, 2):
        attempt = attempt_of(workers, ranks)
        shares = (to_verify(files, n, attempt, attempt.world_size == 4) for n in range(workers))
        assert Counter(itertools.chain(*shares)) == Counter(files)


PRIVATE = """
import zlib
def private(checkpoint):
    write(checkpoint)
    path = file_of(checkpoint)
    checkpoint.declare(path, 8, zlib.crc32(path.read_bytes()), private=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "ranks"), [(2, [0]), (1, [0, 1]), (3, [0, 1])])
def test_at_another_size_a_worker_fetches_what_other_ranks_wrote(bucket, tmp_path, workers, ranks):
    with BucketRig(tmp_path / "unused", bucket) as rig:
        for rank in rig.start(every_steps=1):
            rank.run(PRIVATE)
            rank.next_save("private")
        rig.all("train(1)")
        rig.settled(1)
        rig.kill()

        rig.launch(workers=workers)

        state = until(lambda: (found := rig.records.checkpoint_state) and found.ready and found)
        fetched = names_in(rig.pods[0].stage / state.resume.name)
        assert fetched == [f"weights-{rank}" for rank in ranks]
