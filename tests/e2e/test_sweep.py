"""Tests examples/sweep, which runs 20 jobs from one template on one volume."""

import json
import re
import runpy
import sys

import pytest
import yaml

from tests.docs.manual import line, shell
from tests.e2e.harness.jobs import Job
from tests.e2e.harness.sandbox import CHECKOUT


@pytest.mark.timeout(1800)
@pytest.mark.slow
def test_each_trial_has_its_own_path_and_its_best_in_status(cluster, monkeypatch, capsys):
    def output_of(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(CHECKOUT / "examples/sweep" / script), run_name="__main__")
        return capsys.readouterr().out

    def follow(words, flag=""):
        written = line("docs/how-to/jobs/write-a-manifest.md", words)
        command = f"{written} --namespace {cluster.namespace} {flag}"
        return shell(command, KUBECONFIG=cluster.kubeconfig)

    cluster.patience = 600
    cluster.claim("checkpoints")
    manifests = list(yaml.safe_load_all(output_of("sweep.py")))
    trainers = [manifest["spec"]["template"]["spec"]["containers"][0] for manifest in manifests]
    for trainer in trainers:
        trainer["workingDir"] = str(CHECKOUT)

    assert follow("kubectl apply", "--dry-run=server").count("created") == 20
    cluster.apply(*manifests)

    bests = set()
    for manifest, trainer in zip(manifests, trainers, strict=True):
        job = Job(cluster, manifest, None)
        status = job.await_phase("Succeeded")
        alone = output_of("train.py", *trainer["args"])
        losses = {int(n): float(x) for n, x in re.findall(r"step (\d+): val_loss (\S+)", alone)}
        best, last = status["bestCheckpoint"], status["lastCheckpoint"]
        assert (status["step"], status["failures"]) == (100, 0)
        assert status["metrics"] == {"val_loss": losses[100]}
        assert best["metrics"] == {"val_loss": min(losses.values())}
        assert best["step"] == min(losses, key=losses.get)
        paths = (cluster.volume.path / job.name).glob("*/line.json")
        lines = {f"/checkpoints/{job.name}/{path.parent.name}": path.read_text() for path in paths}
        assert lines.keys() == {best["directory"], last["directory"]}
        assert json.loads(lines[last["directory"]]) == json.loads(alone.partition("line: ")[2])
        bests.add(best["metrics"]["val_loss"])
    assert len(bests) == 20

    assert follow("kubectl wait").count("condition met") == 20
    ranking = [float(row.split()[1]) for row in follow("kubectl get").splitlines()[1:]]
    assert ranking == sorted(bests)
