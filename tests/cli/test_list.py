"""Checks that the command behaves as kubectl does, against a real API server."""

import asyncio
import concurrent.futures
import json
import os
import pty
import re
import subprocess
import sys

import pytest
import yaml

from laststep_cli.cluster import connection
from tests.chart.helm import ROOT, render
from tests.cli.user import User
from tests.e2e.harness.api import Api
from tests.operator.api.jobs import manifest
from tests.support.control_plane import ControlPlane
from tests.support.relay import Relay
from tests.support.wait import until

INSTALLED = ("ClusterRole", "Deployment", "StatefulSet")
SWEEP = {"a": ("0.01", 2.5), "b": ("1e-4", 0.125), "c": ("0.1", None), "d": ("2e-3", 10.0)}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("list"), api_only=True) as plane:
        admin = User(plane.kubeconfig)
        plane.without_laststep = admin.refused("list"), admin.run("doctor", code=1)
        plane.kubectl("apply", "--filename", ROOT / "crds")
        plane.await_crds()
        plane.kubectl("create", "namespace", "system")
        chart = [each for (kind, _), each in render().items() if kind in INSTALLED]
        plane.kubectl("apply", "--filename=-", input=yaml.safe_dump_all(chart))
        plane.api = Api(plane.kubeconfig)
        plane.kubectl("create", "namespace", "team")
        for name, (rate, loss) in SWEEP.items():
            add(plane, "team", name, {"lr": rate}, metrics={"val/loss": loss} if loss else {})
        add(plane, "default", "elsewhere", {}, message="\x1b[2J[bold]日本\nx")
        yield plane


@pytest.fixture(scope="module")
def viewer(plane):
    return User.with_role(plane, "team", "view")


def add(plane, namespace, name, labels, **status):
    body = manifest({}) | {"metadata": {"name": name, "labels": labels}}
    plane.api.create("trainingjob", body, namespace)
    set_status(plane, namespace, name, phase="Running", observedGeneration=1, **status)


def set_status(plane, namespace, name, **status):
    plane.api.patch("trainingjob", f"{name}/status", {"status": status}, namespace)


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_columns_are_chosen_and_sorted_as_numbers(viewer):
    said = viewer.run("list", "-c", "name, label:lr,metric:val/loss", "--sort-by=-metric:val/loss")
    assert rows(said) == [
        ["NAME", "LR", "VAL/LOSS"],
        ["d", "2e-3", "10"],
        ["a", "0.01", "2.5"],
        ["b", "1e-4", "0.125"],
        ["c", "0.1", "<none>"],
    ]
    by_rate = viewer.run("list", "-c", "NAME", "--sort-by", "label:lr", "--no-headers")
    assert by_rate.split() == ["b", "d", "a", "c"]
    assert rows(viewer.run("list", "-c", "+label:lr"))[0][-3:] == ["FAILURES", "AGE", "LR"]
    assert "did you mean phase?" in viewer.refused("list", "-c", "phaze")
    assert "did you mean metric:loss?" in viewer.refused("list", "--sort-by", "loss")


def test_a_label_selector_filters_the_list_in_every_format(viewer, monkeypatch):
    monkeypatch.setattr(connection, "_PAGE_OBJECTS", 1)
    chosen = "list", "-l", "lr in (0.1,0.01)", "-o"
    listed = json.loads(viewer.run(*chosen, "json"))
    assert [job["metadata"]["name"] for job in listed["items"]] == ["a", "c"]
    assert yaml.safe_load(viewer.run(*chosen, "yaml")) == listed
    assert viewer.run(*chosen, "name").split() == [f"trainingjob.laststep.dev/{n}" for n in "ac"]
    nothing = viewer.invoke("list", "-l", "lr=7")
    assert (nothing.exit_code, nothing.stdout) == (0, "")
    assert "No TrainingJobs found in the namespace team" in nothing.stderr
    assert "unable to parse" in viewer.refused("list", "-l", "lr in")


def test_commands_respect_the_namespace_and_the_users_rights(plane, viewer):
    assert "at the cluster scope" in viewer.refused("list", "-A")
    assert 'in the namespace "default"' in viewer.refused("-n", "default", "list")
    said = User(plane.kubeconfig).run("list", "-A", "-c", "name,message")
    assert rows(said)[1] == ["default", "elsewhere", r"\x1b[2J[bold]日本\nx"]
    assert len(rows(said)) == 6
    assert "team/a" in viewer.run("describe", "trainingjob.laststep.dev/a")
    assert '"e" not found' in viewer.refused("describe", "e")
    for name in "", "..", "a/status":
        assert "is not a name" in viewer.refused("describe", name)


def test_it_picks_the_context_that_kubectl_picks(plane, viewer, tmp_path):
    other = json.loads(plane.kubeconfig.read_text())
    other["contexts"][0]["name"] = other["current-context"] = "admin"
    (tmp_path / "other").write_text(yaml.safe_dump(other))
    both = User(f"{viewer.kubeconfig}:{tmp_path / 'missing'}:{tmp_path / 'other'}")
    names = both.kubectl("get", "trainingjobs", "-o", "name")
    assert both.kubectl("laststep", "list", "-o", "name") == names
    assert "elsewhere" in both.run("list", "--context", "admin")
    assert "elsewhere" in both.run("--kubeconfig", tmp_path / "other", "list")
    assert "no context named prod" in both.refused("list", "--context", "prod")


@pytest.mark.parametrize("text", [None, "", "[1", "- 1", "words", "contexts: [{}]", "a: b"])
def test_a_missing_or_malformed_kubeconfig_is_named_in_the_error(tmp_path, text):
    if text is not None:
        (tmp_path / "config").write_text(text)
    assert str(tmp_path / "config") in User(tmp_path / "config").refused("list")


async def test_a_watch_prints_what_changes_and_outlives_a_broken_link(plane, viewer, tmp_path):
    async def await_text(text):
        await asyncio.to_thread(until, lambda: text in log.read_text())

    config, log = json.loads(viewer.kubeconfig.read_text()), tmp_path / "log"
    add(plane, "team", "watched", {"watch": "me"}, step=1)
    async with Relay(plane.url) as relay:
        config["clusters"][0]["cluster"]["server"] = relay.url
        (tmp_path / "config").write_text(json.dumps(config))
        watch = User(tmp_path / "config").start(log, "list", "-wl", "watch", "-c", "name,step")
        try:
            await await_text("watched")
            set_status(plane, "team", "watched", message="not shown")
            set_status(plane, "team", "watched", step=2)
            await await_text("2")
            relay.cut()
            set_status(plane, "team", "watched", step=3)
            await await_text("3")
            plane.api.delete("trainingjob", "watched", "team")
            await await_text("deleted")
        except BaseException:
            watch.kill()
            raise
    # With the server gone for good, it says so.
    assert await asyncio.to_thread(watch.wait, 120) == 1
    *table, complaint = rows(log.read_text())
    assert [row[1] for row in table] == ["STEP", "1", "2", "3", "was"]
    assert complaint[:5] == ["laststep:", "no", "answer", "from", f"{relay.url}:"]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_is_for_terminals_that_want_it(viewer, no_color, monkeypatch):
    monkeypatch.setenv("NO_COLOR", no_color)
    assert "\x1b" not in viewer.run("describe", "a")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert ("\x1b[32mRunning" in viewer.run("describe", "a")) == (not no_color)


def test_on_a_terminal_the_table_is_redrawn_in_order(plane, viewer):
    reader, terminal = pty.openpty()
    environment = viewer.environment | {"TERM": "xterm", "LINES": "5", "COLUMNS": "80"}
    command = ["laststep", "list", "-w", "-c", "name,step", "--sort-by=-step"]
    watch = subprocess.Popen(command, stdin=terminal, stdout=terminal, env=environment)
    os.close(terminal)

    def await_screen(pattern):
        seen = ""
        while not re.search(pattern, seen):
            seen += os.read(reader, 4096).decode()

    try:
        await_screen(r"\na +0\s+b +0\s+\.\.\. and 2 more")
        set_status(plane, "team", "d", step=9)
        await_screen(r"\nd +9\s+a +0\s+\.\.\. and 2 more")
    finally:
        watch.kill()
        os.close(reader)


def test_kubectl_and_the_shell_complete_names(viewer, tmp_path):
    script = "from laststep_cli import main; main.complete_for_kubectl()"

    def offers(words):
        command = [sys.executable, "-c", script, *words]
        return subprocess.check_output(command, env=viewer.environment, text=True).split()[:-1]

    typed = [["describe", ""], ["-n", "default", "save", ""], ["su"], ["list", "-c", "name,ph"]]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(offers, typed)) == [list("abcd"), [], ["suspend"], ["name,phase"]]


def test_doctor_tells_an_administrator_what_a_user_cannot_see(plane):
    refusal, diagnosis = plane.without_laststep
    assert "laststep is not installed" in refusal
    assert re.search("failed +install", diagnosis)

    node = {"metadata": {"name": "gpu"}, "spec": {"providerID": "aws:///i", "unschedulable": True}}
    plane.api.create("node", node)
    ready = {"status": {"replicas": 3, "readyReplicas": 2}}
    plane.api.patch("statefulset", "laststep-etcd/status", ready, "system")
    found = json.loads(User(plane.kubeconfig).run("doctor", "-o", "json", code=1))
    assert {(each["verdict"], each["message"]) for each in found} >= {
        ("failed", "system/laststep-operator has 0 of 2 pods ready"),
        ("failed", "no replica has ever taken the Lease"),
        ("warning", "system/laststep-etcd has 2 of 3 pods ready"),
        ("warning", "nothing seen here relays AWS's spot warnings: turn on the chart's nodeAgent"),
        ("ok", "raised now: cordon on 1 node"),
    }
    assert "not list TrainingJobs" in User.with_role(plane, "team", None).run("doctor", code=1)
