"""Runs `trainer.py` as a job with one rank in each pod."""

import sys

from tests.frameworks.examples import run_example

PRELOAD = ["torch", "torch._dynamo", "torch.distributed.fsdp", "laststep.torch"]


def train(folder, device, wrapper, workers, checkpoint=None, **options):
    """Returns the finished `Run` of a job whose ranks are forked."""
    spec = {"workers": workers, "ranksPerWorker": 1, "preload": PRELOAD}
    spec["checkpoint"] = {"everySteps": 5, **(checkpoint or {})}
    command = [sys.executable, "-m", "tests.gpu.trainer", device, wrapper]
    return run_example("fsdp", folder, command=command, spec=spec, **options)


def digests(run):
    """Returns each rank's digest of its weights."""
    return sorted(run.printed(r"rank \d+ ends with \w{64}"))


def assert_resumes_exactly(folder, device, wrapper, workers, env=None):
    """Checks that two preemptions and a kill change no bit of the weights."""
    calm = train(folder / "calm", device, wrapper, workers, env=env)
    run = train(folder, device, wrapper, workers, env=env, preempt_at=[3, 8], kill_at=[17])

    assert (run.counts[0], len(digests(calm))) == (4, workers)
    assert digests(run) == digests(calm)
    assert "keeps its own timeouts" not in run.output
    assert "stragglers cannot be found" not in run.output
