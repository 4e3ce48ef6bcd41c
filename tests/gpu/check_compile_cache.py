"""Checks that a job's new pods find what its old ones have compiled."""

import re
from pathlib import Path

import pytest

from tests.support.local import laststep, manifest

SCRIPT = Path(__file__).parents[1] / "compile_cache/compiling.py"


@pytest.mark.parametrize(
    "framework", ["torch", pytest.param("jax", marks=pytest.mark.needs(jax=True))]
)
def test_a_handover_does_not_compile_again(device, framework, tmp_path, monkeypatch):
    for name in ("LASTSTEP_COMPILE_CACHE", "TMPDIR", "HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):  # importing torch may set them
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LAST_ATTEMPT", "2")
    job = manifest(tmp_path, [SCRIPT, framework, device])

    run = laststep("run", job, "--dir", tmp_path / "saves", "--handover-at", 3, cwd=tmp_path)

    output = run.stdout + run.stderr
    assert run.returncode == 0, output
    first, second = re.findall(r"attempt \d: (\d+) compiled, (\d+) cached", output)
    assert (int(first[0]) > 0, first[1]) == (True, "0")
    assert second == ("0", first[0])
