"""However a script's loop ends, the final checkpoint has the right step, and never half a step."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import laststep
from laststep_common.protocol import messages
from laststep_store.schema.records import Best
from tests.sdk import loop_ends, loop_exits
from tests.sidecar.rig import LIBRARY, PATIENCE, Raised, interrupted, results
from tests.support import children

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("python", ["python", "python3.10"])
def test_data_that_runs_out_finishes_the_job_and_data_that_raises_does_not(python):
    done = subprocess.run(
        [children.find(python), "-S", "-B", loop_ends.__file__],
        env={"PYTHONPATH": f"{LIBRARY}:{ROOT}"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    outcomes = json.loads(done.stdout)
    loops = loop_ends.LOOPS
    assert outcomes["runs out"] == {loop: [4, 4, True, True] for loop in loops + loop_ends.SLICES}
    assert outcomes["raises"] == dict.fromkeys(loops, False)
    assert outcomes["is empty"] == {loop: [0, 0, True, True] for loop in loops}


def test_a_save_from_code_that_the_loop_runs_as_a_module_does_not_end_the_loop(tmp_path):
    source = "for step in job.steps(3):\n    exec('job.save()')\n    job.best\n"
    # As if the file had been edited while the script runs.
    (script := tmp_path / "train.py").write_text("for step in job.steps(3): pass\n")
    job = laststep.join(loop_exits.Nothing())
    exec(compile(source, str(script), "exec"), {"job": job})
    assert job.step == 3


LOADER = """
def loader(size):
    while laststep._loop.steps.before_batch() or state.value < size:
        state.value += 1  # its position is what is saved
        yield state.value
def run(size, total=99):
    seen = []
    for batch, step in zip(loader(size), job.steps(total)):
        seen.append(batch)
    return seen
"""


def test_a_loader_that_ends_first_leaves_a_final_checkpoint_of_its_last_step(rig):
    script = "for step, batch in zip(job.steps(99), range(5)): state.value += 1\nstate.value = -1"
    results([rank.begin(script, mode="exec") for rank in rig.start()])
    assert rig.commits == [(5, "final")]
    assert rig.restart() == [5, 5]
    assert rig.all("(job.done, list(zip(job.steps(99), range(5))))") == [[True, []]] * 2


@pytest.mark.parametrize("preempted_at", [1, 4], ids=["early", "at the last step"])
def test_a_loader_before_the_steps_in_zip_resumes_with_the_next_batch(rig, preempted_at):
    (rank,) = rig.start(workers=1)
    rank.do(f"train({preempted_at - 1})")
    rig.notice()
    rig.decision()
    rank.run(LOADER)
    assert interrupted([rank.begin("run(4)")])
    assert rig.restart() == [preempted_at]
    rig.ranks[0].run(LOADER)
    assert rig.all("run(4)") == [list(range(preempted_at + 1, 5))]
    assert rig.commits == [(preempted_at, "preemption"), (4, "final")]


def test_the_last_iteration_is_counted_and_finished_in_one_save_even_under_a_notice(rig):
    ranks = rig.start()
    rig.notice()
    assert rig.decision().step == 1
    # Only a loader before the steps ends the loop in a used iteration, unless an optimizer tells.
    script = "def data():\n    laststep._loop.steps.before_batch()\n    yield\n"
    script += "for _, step in zip(data(), job.steps(99)): state.value += 1"
    results([rank.begin(script, mode="exec") for rank in ranks])
    assert rig.commits == [(1, "final")]
    assert rig.restart() == [1, 1]
    assert rig.all("job.done") == [True] * 2


@pytest.mark.parametrize(
    ("loop", "remedy"),
    [
        ("zip((n for n in range(5)), job.steps(9))", r"zip\(job.steps\(n\), loader\)"),
        ("zip([1, 2], job.steps(9))", r"zip\(job.steps\(n\), loader\)"),
        ("zip(zip(loader(5), [1, 2]), job.steps(9))", r"zip\(job.steps\(n\), loader\)"),
        ("zip(loader(5), job.steps(9), loader(5))", r"zip\(job.steps\(n\), loader\)"),
        ("__import__('itertools').islice(job.steps(9), 5)", r"give the limit to job.steps"),
    ],
)
def test_a_loop_that_would_resume_wrongly_is_refused_before_its_first_step(rig, loop, remedy):
    (rank,) = rig.start(workers=1)
    with pytest.raises(Raised, match=f"UsageError.*{remedy}"):
        rank.run(f"{LOADER}\nfor _ in {loop}: raise AssertionError")
    assert (rank.do("job.done"), rank.saves) == (False, [])


PRELUDE = """
import contextlib, sys
import laststep

class State:
    value = 0
    def save(self, checkpoint):
        (checkpoint.directory / "weights-0").write_text(str(self.value))
    def load(self, checkpoint):
        self.value = int((checkpoint.directory / "weights-0").read_text())

def update(fails_at=None):
    state.value += 1
    if state.value == fails_at:
        raise OSError

state = State()
job = laststep.join(state)
"""
JOIN = "job = laststep.join(state)\n"
OWN_LOOP = "while job.step < 4:\n    update()\n    job.advance()"


def run_script(rig, folder, body, prelude=PRELUDE, **policy):
    rig.launch(workers=1, **policy)
    (script := folder / "train.py").write_text(prelude + textwrap.dedent(body))
    environment = {
        "PYTHONPATH": str(LIBRARY),
        messages.SOCKET_VARIABLE: str(rig.pods[0].socket),
        messages.TOKEN_VARIABLE: rig.attempt.token,
    }
    command = [sys.executable, "-S", script]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )


@pytest.mark.parametrize(
    "body",
    [
        OWN_LOOP,
        "pairs = zip(job.steps(9), range(4))\nfor _ in pairs:\n    update()",
    ],
    ids=["a loop of one's own", "a held zip"],
)
def test_a_script_that_ends_without_finishing_gets_its_final_checkpoint(rig, tmp_path, body):
    done = run_script(rig, tmp_path, body)
    assert (done.returncode, rig.commits) == (0, [(4, "final")])
    assert "Call job.finish() right after the loop" in done.stderr
    assert rig.restart() == [4]


def test_a_script_that_resumes_after_its_last_step_gets_a_final_checkpoint(rig, tmp_path):
    rig.start(workers=1)
    rig.all("(train(4), job.save())")
    rig.settled(1)
    rig.kill()
    assert run_script(rig, tmp_path, OWN_LOOP).returncode == 0
    assert rig.commits == [(4, "manual"), (4, "final")]


@pytest.mark.parametrize(
    "body",
    [
        "while True:\n    update(fails_at=3)\n    job.advance()",
        "update()\njob.advance()\nupdate()\nsys.exit(0)\njob.finish()",
        "with contextlib.suppress(OSError):\n    while job.advance(): update(fails_at=3)",
        """
        def train():
            for _ in held:
                update(fails_at=3)
        held = enumerate(job.steps(9))
        try:
            train()
        except OSError:
            pass
        job.best
        """,
        "job.advance()\nif job.step > 5:\n    job.finish()",
        "",
    ],
    ids=["raises", "exits", "suppresses", "catches", "skips finish", "never trains"],
)
def test_a_script_that_may_have_stopped_within_a_step_gets_no_final_checkpoint(rig, tmp_path, body):
    done = run_script(rig, tmp_path, body, best=Best("loss", "min"))
    assert "laststep/" not in done.stderr
    assert (rig.commits, rig.steps_on_disk()) == ([], [])


@pytest.mark.parametrize(
    "ending", ["sys.exit(0)", "sys.exit()", "raise SystemExit(state.value - 4)"]
)
def test_a_script_that_would_exit_without_finishing_is_refused(rig, tmp_path, ending):
    done = run_script(rig, tmp_path, f"{OWN_LOOP}\n    print(job.step)\n{ending}")
    assert done.stdout == ""
    assert "UsageError: the script exits without job.finish()" in done.stderr


def test_a_state_that_could_not_be_resumed_ends_the_attempt_after_its_save(rig, tmp_path):
    script = """
        class Growing(State, laststep._adapters.base.Adapter):
            def why_unresumable(self):
                return "it has grown" if self.value > 2 else None
        job = laststep.join(state := Growing())
        for step in job.steps(9):
            update()
            if step % 2:
                job.save()
    """
    done = run_script(rig, tmp_path, script, prelude=PRELUDE.removesuffix(JOIN))
    assert "UsageError: it has grown" in done.stderr
    assert rig.commits == [(2, "manual"), (4, "manual")]


def test_a_lost_best_checkpoint_and_an_unusual_mode_are_logged(rig, tmp_path):
    body = """
        save = state.save
        for step in job.steps(3):
            update()
            state.save = (lambda checkpoint: 1 / 0) if step == 1 else save
            job.save({"loss": [1, 3, 2][step]})
        print(job.best.step)
    """
    done = run_script(rig, tmp_path, body, best=Best("loss", "max"))
    assert done.stdout == "3\n"
    assert "job.best is not the checkpoint with {'loss': 3.0}" in done.stderr
    assert "usually keeps the worst checkpoint" in done.stderr


def test_a_held_loop_is_finished_before_the_script_loads_its_best(rig, tmp_path):
    body = """
        pairs = zip(job.steps(9), [5, 1, 3, 4])
        for step, loss in pairs:
            update()
            job.save({"loss": loss}, only_if_best=True)
            print(job.best and job.best.step)
        state.load(job.best)
        print(state.value)
    """
    done = run_script(rig, tmp_path, body, best=Best("loss", "min"))
    assert (done.stdout.split(), done.stderr) == (["None", "1", "2", "2", "2"], "")
    assert rig.restart() == [4]


def test_a_state_can_use_a_thread_pool_in_the_save_at_exit(rig, tmp_path):
    body = """
        from concurrent.futures import ThreadPoolExecutor
        pool, save = ThreadPoolExecutor(1), state.save
        state.save = lambda checkpoint: pool.submit(save, checkpoint)
    """
    done = run_script(rig, tmp_path, textwrap.dedent(body) + OWN_LOOP)
    assert (done.returncode, rig.commits) == (0, [(4, "final")])


EPOCHS = """
def loader():
    for batch in range(2):
        laststep._loop.steps.before_batch()
        yield batch
    laststep._loop.steps.before_batch()

steps = iter(job.steps(6))
for epoch in range(3):
    for batch, step in zip(loader(), steps):
        update()
    job.save({"loss": [2, 1, 3][epoch]})
    job.best
"""
PHASES = """
steps = iter(job.steps(6))
for step in steps:
    update()
    if step == 3:
        break
job.save({"loss": 1})
job.best
for step in steps:
    update()
    job.best
"""
CALLS = """
def phase(last, loss):
    for step in steps:
        update()
        if step == last:
            job.save({"loss": loss})
            break

steps = iter(job.steps(6))
phase(3, 1)
assert job.best.step == 4
phase(None, 2)
"""
ZIPS = """
def phase(size):
    for batch, step in zip(loader(size), steps):
        update()

def loader(size):
    for batch in range(size + 1):
        laststep._loop.steps.before_batch()
        if batch < size:
            yield batch

steps = iter(job.steps(6))
phase(4)
job.save({"loss": 1})
job.best
phase(2)
job.finish()
"""


@pytest.mark.parametrize(
    "body", [EPOCHS, PHASES, CALLS, ZIPS], ids=["epochs", "phases", "calls", "calls with a zip"]
)
def test_a_save_between_two_loops_over_one_iterator_does_not_end_the_job(rig, tmp_path, body):
    ending = "state.load(job.best)\nprint(job.step, job.done, state.value)"
    done = run_script(rig, tmp_path, body + ending, best=Best("loss", "min"))
    assert (done.stdout.split(), done.stderr) == (["6", "True", "4"], "")
