"""Checks that sharded Lightning jobs end as the same script does without laststep."""

import sys

import pytest

from tests.frameworks.examples import run_example


@pytest.mark.needs(gpus=2)
@pytest.mark.parametrize("strategy", ["model-parallel", "fsdp"])
def test_two_preemptions_and_a_kill_change_no_bit(device, strategy, tmp_path):
    script = [sys.executable, "-m", "tests.frameworks.scripts.lightning_fsdp"]
    options = {
        "command": [*script, "--strategy", strategy, "--accelerator", device],
        # Local pods all see the same GPUs, so one pod has both ranks.
        "spec": {"workers": 1, "ranksPerWorker": 2, "checkpoint": {"everySteps": 6}},
    }
    plain = run_example(
        "lightning-fsdp", tmp_path / "plain", env={"WITHOUT_LASTSTEP": 1}, **options
    )

    run = run_example("lightning-fsdp", tmp_path, preempt_at=[3, 8], kill_at=[20], **options)

    results = [sorted(each.printed(r"rank \d, 24 updates: \w{64}")) for each in (plain, run)]
    assert (run.counts[0], len(results[0])) == (4, 2)
    assert results[0] == results[1]
