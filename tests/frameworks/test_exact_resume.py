"""Each framework's example is preempted once, and ends bit for bit as an undisturbed run does.

These are the smallest whole jobs that show it: one worker, and a few steps in two epochs. Each
framework's own file has slow tests with more workers and more interruptions.
"""

import pytest

from tests.frameworks.examples import run_example
from tests.frameworks.outcomes import resumed_at
from tests.frameworks.trainer_jobs import ending

# A notice at step 2 saves step 3, in the middle of every example's first epoch.
NOTICE_AT, SAVED_AT = 2, 3
TWO_RANKS = {"workers": 1, "ranksPerWorker": 2}
DDP_SCRIPT = ["examples/torchrun/train.py", "--steps=20"]


def assert_resumed_exactly(calm, preempted, steps):
    assert (calm.counts, resumed_at(calm)) == ((1, 0, 0), [])
    assert (preempted.counts, resumed_at(preempted)) == ((2, 1, 0), [SAVED_AT])
    assert ending(preempted) == ending(calm)
    assert ending(preempted)[0] == preempted.step == steps


def run_ddp(folder, ranks, **options):
    """Runs the torchrun example's script without torchrun, in ranks that are forked."""
    preload = ["torch", "torch._dynamo", "laststep.torch"]
    spec = {"workers": 1, "ranksPerWorker": ranks, "preload": preload}
    return run_example("torchrun", folder, command=["python", *DDP_SCRIPT], spec=spec, **options)


def test_ddp_resumes_exactly(tmp_path):
    # From three ranks on, the order in which gradients are summed changes the result.
    calm = run_ddp(tmp_path / "calm", ranks=3)
    preempted = run_ddp(tmp_path / "preempted", ranks=3, preempt_at=[NOTICE_AT])

    assert_resumed_exactly(calm, preempted, steps=20)


def test_torchrun_resumes_exactly(tmp_path):
    calm = run_ddp(tmp_path / "calm", ranks=2)
    command = ["torchrun", "--nproc_per_node=2", *DDP_SCRIPT]
    preempted = run_example(
        "torchrun", tmp_path / "preempted", command=command, spec=TWO_RANKS, preempt_at=[NOTICE_AT]
    )

    assert_resumed_exactly(calm, preempted, steps=20)


@pytest.mark.parametrize(
    ("example", "args", "steps"),
    [
        pytest.param("fsdp", "--steps=10", 10, id="fsdp"),
        pytest.param("jax", "--steps=10", 10, id="jax"),
        pytest.param("lightning", "--epochs=2 --output={}", 40, id="lightning"),
        pytest.param("transformers", "--epochs=2 --samples=80 --output={}", 10, id="transformers"),
    ],
)
def test_the_example_resumes_exactly(example, args, steps, tmp_path):
    def run(folder, **options):
        words = [word.format(folder / "output") for word in args.split()]
        return run_example(example, folder, args=words, spec=TWO_RANKS, **options)

    calm = run(tmp_path / "calm")
    preempted = run(tmp_path / "preempted", preempt_at=[NOTICE_AT])

    assert_resumed_exactly(calm, preempted, steps)
