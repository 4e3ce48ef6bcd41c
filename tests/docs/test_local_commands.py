"""The manual's commands that need no cluster work as they are written."""

import re

import pytest
import safetensors.torch

from tests.docs.manual import PAGES, ROOT, block, blocks, line, lines, shell
from tests.support import s3

CHECKPOINTS = "docs/how-to/jobs/manage-checkpoints.md"
TUTORIAL = "docs/tutorial/first-job.md"
PREAMBLE = """
import torch

torch.manual_seed(0)
dataset, model = torch.randn(256, 4), torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
batches = (batch for _ in range(10_000) for batch in loader)

def train_one_step():
    optimizer.zero_grad()
    (model(next(batches)) - 1).square().mean().backward()
    optimizer.step()
"""
EXAMPLES = [each for page in PAGES for each in lines(page) if "laststep run examples/" in each]


@pytest.fixture(scope="module")
def tried(tmp_path_factory):
    """Runs the README's commands on its script, and returns their folder and their output."""
    folder = tmp_path_factory.mktemp("readme") / "gpt"
    folder.mkdir()
    (folder / "train.py").write_text(PREAMBLE + block("README.md", "python", "laststep.join"))
    install, *commands = block("README.md", "sh", "laststep drill").splitlines()
    assert install.startswith("pip install . ")  # which tests/cli/test_wheel.py does
    return folder, shell("\n".join(commands), folder)


@pytest.mark.slow
def test_the_readmes_script_is_preempted_and_passes_its_drill(tried):
    _, said = tried
    assert re.search("resumes from step 101.*no step lost.*the same as a calm one", said, re.DOTALL)


@pytest.mark.slow
def test_listing_verifying_and_exporting_its_checkpoints(tried, tmp_path, monkeypatch):
    [path] = (tried[0] / ".laststep").glob("gpt-*")
    listing = line(CHECKPOINTS, "checkpoints /checkpoints/gpt")
    listed = shell(listing.replace("/checkpoints/gpt", str(path)))
    # On a slow machine, timed saves may have taken the place of the preemption's checkpoint.
    assert re.findall("final|periodic|preemption", listed)[0] == "final"

    for name in s3.inherited():
        monkeypatch.delenv(name)
    with s3.Minio(tmp_path) as minio:
        minio.put_empty("runs")
        bucket = minio.client("runs", "gpt")
        for file in filter(lambda each: each.is_file(), path.rglob("*")):
            bucket.put(str(file.relative_to(path)), file)
        commands = (each for each in lines(CHECKPOINTS) if "s3://" in each)
        assert "final" in shell("\n".join(commands), tmp_path, **s3.environ(minio.url))
    bias = safetensors.torch.load_file(tmp_path / "model.safetensors")["bias"]
    assert bias.item() == pytest.approx(1, abs=1e-4)


@pytest.mark.slow
def test_the_tutorial_ends_with_its_preempted_job_resumed(tmp_path):
    (tmp_path / "train.py").write_text(block(TUTORIAL, "python", "laststep.join"))
    install, make_folder, *commands = lines(TUTORIAL)
    assert install.startswith("pip install ")
    said = shell("\n".join([make_folder, "mv ../train.py .", *commands]), tmp_path)
    shown = block(TUTORIAL, "text", "Attempt 1").splitlines()
    assert [each for each in shown if each not in said] == []
    assert "the same as a calm one" in said


def test_writing_a_manifest(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    shown = blocks("docs/how-to/jobs/write-a-manifest.md", "sh")
    # The sweep needs a cluster, and tests/e2e/test_sweep.py runs it.
    said = shell("".join(each for each in shown if "kubectl" not in each), tmp_path)
    assert said == "gpt-train: valid\nline: valid\n"


@pytest.mark.slow
@pytest.mark.parametrize("command", EXAMPLES)
def test_an_example_loses_no_step(command, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert re.search("1 preemption.*no step lost", shell(command, tmp_path))
