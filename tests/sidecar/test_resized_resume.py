"""Tests that after a resize each worker gathers only the files that its ranks ask for."""
# ruff: noqa: F811

import pytest

from tests.sidecar.rig import until
from tests.sidecar.test_protection import change_a_byte, minio, new_place, rig  # noqa: F401

SHARDED = """
import zlib
from laststep._adapters.base import Adapter
from laststep_common.formats.tensor_files import INDEX, SHARDS, group

class Sharded(Weights, Adapter):
    "Each rank loads the shard of the next rank, after a look at its own state.json."

    planned, go_on = [], threading.Event()

    def save(self, checkpoint):
        (folder := checkpoint.directory / f"rank-{checkpoint.rank:05d}").mkdir(parents=True)
        for name in (INDEX, "tensors-shards-00000.safetensors"):
            (folder / name).write_bytes(data := b"%08d" % self.value)
            checkpoint.declare(folder / name, len(data), zlib.crc32(data), private=True)

    def plan_load(self, rank, writers, fetch):
        self.planned.append(int((fetch([group(rank, INDEX)]) / group(rank, INDEX)).read_text()))
        self.go_on.wait()
        fetch([group(rank + 1, SHARDS)])
        return True

    def load(self, checkpoint):
        (path,) = checkpoint.directory.glob(group(checkpoint.rank + 1, SHARDS) + "*")
        self.value = int(path.read_text())
        found = checkpoint.directory.glob("*/*.safetensors")
        self.found = sorted(int(path.parent.name[5:]) for path in found)

class Subclass(Sharded):
    def load(self, checkpoint):
        super().load(checkpoint)

state = %s()
"""


def give_state(ranks, kind="Sharded", waits=False):
    for rank in ranks:
        rank.run(SHARDED.replace("%s()", f"{kind}()") + ("" if waits else "state.go_on.set()"))


def shrink(rig, **options):
    """Commits step 1 with three workers, and has two new ones start on a save that only pods hold.

    Returns that save's step.
    """
    give_state(rig.launch(workers=3, keep=10))
    rig.all("(join(), train(1), job.save())")
    rig.tidied(1)
    rig.all("train(3)")
    rig.storage.hold()
    step = rig.hand_over(rig.pods[2])
    rig.storage.downloaded.clear()
    give_state(rig.launch_next([rig.add_pod(3), rig.add_pod(4)]), **options)
    return step


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("Sharded", [[1], [2]]), pytest.param("Subclass", [[0, 1, 2]] * 2, marks=pytest.mark.slow)],
)
def test_a_worker_gathers_what_its_ranks_ask_for_or_else_everything(rig, kind, expected):
    step = shrink(rig, kind=kind)

    assert rig.resumed(rig.begin("join()")) == step
    assert rig.all("state.found") == expected
    assert rig.storage.downloaded == []


@pytest.mark.slow
def test_a_sidecar_may_restart_while_its_rank_plans(rig):
    step = shrink(rig, waits=True)
    joining = rig.begin("join()")
    until(lambda: all(rank.aside("state.planned") for rank in rig.ranks))

    rig.pods[1].kill_sidecar()
    rig.restart_sidecar(rig.pods[1])
    for rank in rig.ranks:
        rank.aside("state.go_on.set()")

    assert rig.resumed(joining) == step
    assert rig.all("state.found") == [[1], [2]]


@pytest.mark.slow
def test_damage_that_shows_while_the_ranks_plan_leads_to_the_durable_checkpoint(rig):
    step = shrink(rig, waits=True)
    joining = rig.begin("join()")
    until(lambda: all(rank.aside("state.planned") for rank in rig.ranks))

    for pod in rig.live:
        for file in pod.memory.glob(f"*step-{step:09d}-*/rank-00002/*.safetensors"):
            change_a_byte(file)
    for rank in rig.ranks:
        rank.aside("state.go_on.set()")
    until(lambda: rig.records.checkpoint_state.awaits_storage)
    rig.storage.release()

    until(lambda: rig.skip(1) or all(future.done() for future in joining))
    assert rig.resumed(joining) == 1
