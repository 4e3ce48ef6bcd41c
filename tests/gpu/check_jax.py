"""Checks that a JAX job resumes exactly, from Orbax's files and from each rank's own."""

import pytest

from tests.frameworks.examples import run_example


@pytest.mark.needs(jax=True)
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.needs(gpus=2))])
def test_two_preemptions_and_a_kill_change_no_bit(device, ranks, tmp_path):
    env = {
        "JAX_PLATFORMS": device,
        "XLA_FLAGS": "--xla_gpu_deterministic_ops=true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # other checks keep memory on the GPU
    }
    spec = {
        "workers": 1,
        "ranksPerWorker": ranks,
        "checkpoint": {"everySteps": 5, "peerCopies": "Always"},
    }
    calm = run_example("jax", tmp_path / "calm", spec=spec, env=env)

    run = run_example("jax", tmp_path, spec=spec, env=env, preempt_at=[3, 8], kill_at=[17])

    assert run.counts[0] == 4
    assert run.printed(r"^weights sha256: \w+") == calm.printed(r"^weights sha256: \w+") != []
