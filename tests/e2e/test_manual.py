"""The manual's commands for a running job work as they are written."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from laststep_operator.kube.notice_sources import Rules, node_notices
from tests.docs.manual import line, lines, shell
from tests.e2e.harness.jobs import PlainJob
from tests.e2e.harness.pod_logs import serving_logs
from tests.support import children

CONTROL = "docs/how-to/jobs/watch-and-control.md"
NOTICES = "docs/how-to/cluster/raise-notices.md"
TUTORIAL = "docs/tutorial/on-a-cluster.md"


@pytest.fixture
def kubeconfig(cluster, tmp_path):
    path = shutil.copy(cluster.kubeconfig, tmp_path)
    shell(f"kubectl config set-context --current --namespace {cluster.namespace}", KUBECONFIG=path)
    return path


def test_watching_and_controlling_a_job(cluster, kubeconfig, tmp_path):
    def follow(command):
        return shell(command, tmp_path, KUBECONFIG=kubeconfig)

    def watch(command, words):
        log = tmp_path / command.replace(" ", "_")
        process = children.spawn(["env", f"KUBECONFIG={kubeconfig}", *shlex.split(command)], log)
        try:
            job.until(lambda: words in log.read_text(), f"{words!r} from {command}")
        finally:
            process.kill()
            process.wait()

    trainer = {"command": ["python", "/shared/gpt/talkative.py", "/shared/gpt"]}
    job = PlainJob(cluster, "gpt", trainer=trainer, maxFailures=0)
    shutil.copy(Path(__file__).parent / "trainers" / "talkative.py", job.folder)
    job.manifest["metadata"]["labels"] = {"sweep": "lr", "lr": "0.003"}
    (tmp_path / "job.yaml").write_text(json.dumps(job.manifest))

    with serving_logs(cluster):
        follow(line(TUTORIAL, "kubectl apply"))
        job.await_training(1)
        watch(line(TUTORIAL, "list --watch"), "Running")
        watch(line(CONTROL, "metric:loss -w"), "Running")
        watch(line(CONTROL, "logs gpt -f"), "rank 1 did step 1\n")
    assert "0.003" in follow(line(CONTROL, "sweep=lr"))
    assert cluster.namespace in follow(line(CONTROL, "list -A"))

    for command in "preempt gpt", "describe gpt", "report gpt":  # The tutorial shows these too.
        assert line(TUTORIAL, command) == line(CONTROL, command)
    assert "lost no step" in follow(line(CONTROL, "preempt gpt"))
    job.await_training(2)
    follow(line(NOTICES, "kubectl drain").replace("gpu-7", job.node(1)))
    job.await_training(3)
    job.assert_no_step_lost()

    step = job.resumed_at(2)
    follow(line("docs/how-to/jobs/manage-checkpoints.md", "rollback").replace("4000", str(step)))
    job.await_training(4)
    assert job.resumed_at(4) == step

    assert "Running" in follow(line(CONTROL, "describe gpt"))
    follow(line(CONTROL, "report gpt"))
    assert "notice of" in (tmp_path / "gpt.html").read_text()


def test_raising_a_notice_yourself(bare_cluster):
    node = bare_cluster.nodes[0]

    def notices_after(command):
        command = command.replace("gpu-7", node).replace("2030", "2999")  # always far off
        shell(command, KUBECONFIG=bare_cluster.kubeconfig)
        return node_notices(bare_cluster.get("node", node), Rules())

    *raisings, withdrawal = (each for each in lines(NOTICES) if "annotate" in each)
    found = []
    for command in raisings:
        found += notices_after(command)
        assert notices_after(withdrawal) == ()
    assert [each.lead_seconds for each in found[:2]] == [30, 600]
    assert [each.hint for each in found] == [False, False, True]
