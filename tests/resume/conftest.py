import pytest

from laststep._resume_check import findings, recorder
from tests.sidecar.conftest import rig

__all__ = ["rig"]


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(findings, "noted", findings.Findings())
    monkeypatch.setattr(recorder, "_active", None)
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
