"""Loaders over Hugging Face, WebDataset and MosaicML streams resume as they run undisturbed."""

import os
import subprocess
import sys

import pytest

from tests.frameworks.examples import ROOT
from tests.stacks.environments import stack_variables

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("library", "stack"),
    [("hugging_face", None), ("webdataset", "webdataset"), ("mosaic", "streaming")],
)
def test_a_resume_gives_the_batches_of_a_run_without_laststep(tmp_path, library, stack):
    run = subprocess.run(
        [sys.executable, "-m", "tests.stacks.stream_loaders", library, tmp_path],
        cwd=ROOT,
        env=os.environ | (stack_variables(stack) if stack else {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )

    assert run.returncode == 0, run.stdout
    assert "not exact" not in run.stdout
