"""The coordinator is killed at every operation of a commit, retention and adoption, in turn."""

import asyncio
import itertools

import pytest

from laststep_common.formats import done_files
from laststep_store.schema import keys
from tests.sidecar.rig import Rig, until, untouched


class Guillotine:
    """Lets so many changes through, and no operation after them. A read leaves nothing behind."""

    def __init__(self, allowed, rig):
        self.allowed, self.done, self.fallen, self._rig = allowed, [], False, rig

    async def __call__(self, operation, arguments, proceed):
        change = self._change(operation, arguments)
        if change and len(self.done) == self.allowed and not self.fallen:
            self.fallen = True
            if operation == "delete_folder":  # the one operation that can be cut in half
                for file in sorted((self._rig.path / arguments[0]).glob("[w0]*"))[:1]:
                    file.unlink()
        if self.fallen:
            await asyncio.Future()
        self.done += [change] if change else []
        return await proceed()

    @staticmethod
    def _change(operation, arguments):
        if operation == "transact" and arguments[1]:
            first = arguments[1][0]
            routine = any(
                part in first.key for part in (keys.REPORTS, keys.ALIVE, keys.WATCHDOG_STATE)
            )
            return None if routine else f"{type(first).__name__} {first.key.split('/')[5]}"
        if operation == "delete_folder" and arguments[0].startswith(done_files.PREFIX):
            return "delete done files"
        if operation in ("write", "create", "delete", "delete_folder"):
            return f"{operation} {arguments[0].partition('/')[2]}".strip()
        return None


def kill_during_second_save(rig, allowed):
    (rank,) = rig.start(workers=1, every_steps=1, keep=1)
    rank.do("train(1)")
    rig.tidied(1)
    guillotine = rig.pods[0].tap = Guillotine(allowed, rig)
    # The guillotine can fall on another write of the sidecar before the rank has written its save.
    rank.do("(train(2), job._checkpointer.finish_write())")
    until(lambda: guillotine.fallen or rig.records.checkpoint_state.tidied == 2)
    rig.pods[0].kill_sidecar()
    return guillotine


def restart_sidecar(rig, done):
    rig.pods[0].tap = untouched
    rig.pods[0].start_sidecar()
    rig.tidied(2)
    assert (rig.commits, rig.tallied()) == ([(2, "periodic")], {"periodic": 2})
    assert rig.restart(keep=1) == [2]


def restart_attempt(rig, done):
    assert rig.restart(keep=1) == [2]


def restart_attempt_with_a_wiped_store(rig, done):
    assert 2 in rig.steps_on_disk("laststep.committed") or "Delete commits" not in done
    rig.commit(rig.records.transaction().delete("", prefix=True))
    assert rig.restart(keep=1, must_resume=True) == [2]


@pytest.mark.parametrize(
    "recover", [restart_sidecar, restart_attempt, restart_attempt_with_a_wiped_store]
)
def test_the_job_resumes_wherever_the_coordinator_was_killed(tmp_path, recover):
    for allowed in itertools.count():
        with Rig(tmp_path / str(allowed)) as rig:
            guillotine = kill_during_second_save(rig, allowed)
            print("killed after", guillotine.done)
            recover(rig, guillotine.done)
            checkpoint_state = rig.tidied(0)
            assert checkpoint_state.set_aside == checkpoint_state.spared == ()
            until(lambda: rig.steps_on_disk() == [2] and not any(rig.path.glob("laststep.done.*")))
        if not guillotine.fallen:
            break
    order = [
        "write laststep.manifest.json",
        "Put commits",
        "write laststep.committed",
        "write laststep.checksums.json",
        "Delete commits",
        "delete laststep.committed",
        "delete_folder",
    ]
    assert list(dict.fromkeys(change for change in guillotine.done if change in order)) == order


def test_an_adoption_that_is_cut_short_is_finished_by_the_next_attempt(tmp_path):
    for allowed in itertools.count():
        with Rig(tmp_path / str(allowed)) as rig:
            (rank,) = rig.start(workers=1, every_steps=1)
            rig.pods[0].kill_sidecar()
            rank.do("(train(1), job._checkpointer.finish_write())")
            rig.kill()
            guillotine = Guillotine(allowed, rig)
            rig.launch(workers=1, tap=guillotine)
            until(lambda cut=guillotine: cut.fallen or rig.records.checkpoint_state)
            recorded = "Put commits" in guillotine.done
            assert recorded or rig.steps_on_disk("laststep.committed") == []
            assert rig.restart() == [1]
            assert (rig.commits, rig.tidied(0).set_aside) == ([(1, "periodic")], ())
        if "write laststep.committed" in guillotine.done:
            break
