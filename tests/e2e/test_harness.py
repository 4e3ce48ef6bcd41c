"""Tests that process nodes behave like kubelets. Tests marked `kubelet` run on both."""

import signal

import psutil
import pytest

from tests.support.wait import until

# Process 1 ignores SIGTERM unless it has a handler.
SERVE = "echo up; while :; do sleep 0.1; done"


@pytest.fixture
def cluster(bare_cluster):
    return bare_cluster


def shell(cluster, name, script, **fields):
    """Returns a container that runs a shell script with the shared volume mounted."""
    mounts = [{"name": "shared", "mountPath": "/shared"}, *fields.pop("volumeMounts", [])]
    container = {"name": name, "image": cluster.image, "command": ["sh", "-c", script]}
    return container | {"volumeMounts": mounts} | fields


def run(cluster, *containers, volumes=(), **fields):
    """Creates the pod "p" with these containers."""
    spec = {"restartPolicy": "Never", "containers": list(containers)} | fields
    spec["volumes"] = [cluster.volume.entry, *volumes]
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec})


def status(cluster):
    return cluster.get("pod", "p")["status"]


def states(cluster, state):
    return {each["name"]: each["state"][state] for each in status(cluster)["containerStatuses"]}


def await_phase(cluster, phase):
    until(lambda: status(cluster)["phase"] == phase, 180, f"phase {phase}")


def await_up(cluster, *containers):
    """Waits until each container has printed "up", and returns the name of the pod's node."""
    until(lambda: all("up" in cluster.logs("p", each) for each in containers), 180)
    await_phase(cluster, "Running")
    return cluster.get("pod", "p")["spec"]["nodeName"]


def condition(resource, name):
    return {each["type"]: each for each in resource["status"]["conditions"]}[name]


@pytest.mark.kubelet
def test_a_container_gets_its_variables_and_volumes_and_nothing_else(cluster, monkeypatch):
    monkeypatch.setenv("INHERITED", "leak")
    named = {"apiVersion": "v1", "metadata": {"name": "given"}}
    cluster.apply(
        named | {"kind": "Secret", "stringData": {"WORD": "hush"}},
        named | {"kind": "ConfigMap", "data": {"a": "one", "b": "two"}},
    )
    script = """
        echo $$$$ $PWD $0 "$JOINED" $S_WORD $KEY ${INHERITED-unset} $IP
        cat /etc/given/a /b /secret/WORD /dev/shm/init
        touch /read-only/file 2>/dev/null || echo ' refused'
    """
    memory = {"name": "memory", "mountPath": "/dev/shm"}
    main = shell(
        cluster,
        "main",
        script,
        args=["$(NAME)"],
        workingDir="/shared",
        envFrom=[{"prefix": "S_", "secretRef": {"name": "given"}}],
        env=[
            {"name": "NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": "JOINED", "value": "$(NAME),$$(NAME),$(KEY)"},
            {"name": "KEY", "valueFrom": {"configMapKeyRef": {"name": "given", "key": "a"}}},
            {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        ],
        volumeMounts=[
            {"name": "config", "mountPath": "/etc/given"},
            {"name": "config", "mountPath": "/b", "subPath": "b"},
            {"name": "secret", "mountPath": "/secret"},
            {"name": "memory", "mountPath": "/read-only", "readOnly": True},
            memory,
        ],
    )
    volumes = [
        {"name": "config", "configMap": {"name": "given"}},
        {"name": "secret", "secret": {"secretName": "given"}},
        {"name": "memory", "emptyDir": {"medium": "Memory"}},
    ]
    init = shell(cluster, "init", "printf first >/dev/shm/init", volumeMounts=[memory])
    run(cluster, main, initContainers=[init], volumes=volumes)

    await_phase(cluster, "Succeeded")
    assert cluster.logs("p", "main").splitlines() == [
        f"1 /shared p p,$(NAME),$(KEY) hush one unset {status(cluster)['podIP']}",
        "onetwohushfirst refused",
    ]


@pytest.mark.kubelet
def test_each_way_to_exit_is_reported(cluster):
    fallback = {"terminationMessagePolicy": "FallbackToLogsOnError"}
    run(
        cluster,
        shell(cluster, "wrote", "printf why >/dev/termination-log; echo no; exit 3", **fallback),
        shell(cluster, "logged", "echo last words; exit 1", **fallback),
        shell(cluster, "fine", "python -c 'print(1)'", **fallback),
        shell(cluster, "absent", "", command=["no-such-program"]),
    )

    await_phase(cluster, "Failed")
    ended = states(cluster, "terminated")
    assert "no-such-program" in ended["absent"].pop("message")
    assert {name: (s["exitCode"], s["reason"], s.get("message")) for name, s in ended.items()} == {
        "wrote": (3, "Error", "why"),
        "logged": (1, "Error", "last words\n"),
        "fine": (0, "Completed", None),
        "absent": (128, "StartError", None),
    }


@pytest.mark.kubelet
def test_a_drain_stops_the_sidecar_after_the_main_container(cluster):
    record = "echo {} >>/shared/order"
    main = f"trap 'sleep 1; {record.format('main')}; exit' TERM; {SERVE}"
    sidecar = f"trap '{record.format('sidecar')}; exit' TERM; {SERVE}"
    run(
        cluster,
        shell(cluster, "main", main),
        initContainers=[shell(cluster, "sidecar", sidecar, restartPolicy="Always")],
    )

    cluster.drain(await_up(cluster, "main", "sidecar"), "--force")

    assert (cluster.volume.path / "order").read_text().split() == ["main", "sidecar"]
    assert not cluster.exists("pod", "p")


@pytest.mark.kubelet
def test_the_grace_period_ends_in_a_kill(cluster):
    stubborn = shell(cluster, "main", f"trap 'echo heard' TERM; {SERVE}")
    run(cluster, stubborn, terminationGracePeriodSeconds=3)
    await_up(cluster, "main")
    cluster.patch("pod", "p", {"metadata": {"finalizers": ["laststep.dev/test"]}})
    try:
        cluster.kubectl("delete", "pod", "p", "--wait=false")

        await_phase(cluster, "Failed")
        assert states(cluster, "terminated")["main"]["exitCode"] == 137
    finally:
        cluster.patch("pod", "p", {"metadata": {"finalizers": None}})


def test_a_container_that_cannot_start_waits_with_a_reason(cluster):
    late = shell(cluster, "late", "true", envFrom=[{"secretRef": {"name": "late"}}])
    run(cluster, late, shell(cluster, "pull", "true", image="missing:1"))

    reasons = {"late": "CreateContainerConfigError", "pull": "ErrImagePull"}
    until(lambda: {name: s["reason"] for name, s in states(cluster, "waiting").items()} == reasons)
    cluster.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "late"}})

    until(lambda: status(cluster)["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 0)
    assert status(cluster)["phase"] == "Pending"


def test_a_killed_sidecar_returns_and_a_killed_main_container_does_not(cluster):
    sidecar = shell(cluster, "sidecar", f"trap exit TERM; {SERVE}", restartPolicy="Always")
    main = shell(cluster, "main", f"RANK=3 sleep 1000 & {SERVE}")
    run(cluster, main, initContainers=[sidecar])
    await_up(cluster, "main", "sidecar")
    rank = until(lambda: cluster.process("p", "main", RANK="3"))

    cluster.process("p", "sidecar").kill()
    until(lambda: status(cluster)["initContainerStatuses"][0]["restartCount"] == 1)
    await_up(cluster, "sidecar")
    cluster.process("p", "main").send_signal(signal.SIGKILL)

    await_phase(cluster, "Failed")
    assert states(cluster, "terminated")["main"]["exitCode"] == 137
    assert not rank.is_running()


def test_a_freeze_stops_processes_and_a_power_cut_shows_after_the_boot(cluster):
    run(cluster, shell(cluster, "main", "echo up; exec sleep 1000"))
    node = cluster.node(await_up(cluster, "main"))
    process = cluster.process("p", "main")

    node.freeze()
    until(lambda: process.status() == psutil.STATUS_STOPPED)
    node.thaw()
    until(lambda: process.status() == psutil.STATUS_SLEEPING)
    node.power_off()

    assert not process.is_running()
    assert status(cluster)["phase"] == "Running"
    renewed = cluster.api.get("lease", node.name, "kube-node-lease")["spec"]["renewTime"]
    node.power_on()
    await_phase(cluster, "Failed")
    assert states(cluster, "terminated")["main"]["exitCode"] == 255
    assert cluster.api.get("lease", node.name, "kube-node-lease")["spec"]["renewTime"] > renewed


def test_a_graceful_shutdown_ends_the_pods_and_then_the_node(cluster):
    mount = {"name": "checkpoints", "mountPath": "/claim"}
    script = f"trap 'touch /claim/saved; exit 143' TERM; {SERVE}"
    run(cluster, shell(cluster, "main", script, volumeMounts=[mount]), volumes=[cluster.claim()])
    node = cluster.node(await_up(cluster, "main"))

    node.shut_down()

    until(lambda: not node.powered)
    assert condition(cluster.get("node", node.name), "Ready")["message"] == "node is shutting down"
    pod = cluster.get("pod", "p")
    assert (pod["status"]["phase"], pod["status"]["reason"]) == ("Failed", "Terminated")
    assert condition(pod, "DisruptionTarget")["reason"] == "TerminationByKubelet"
    assert (cluster.volume.path / "saved").exists()


def test_nodes_are_restored_between_tests(cluster):
    first, second, third = cluster.nodes
    cluster.taint(first, "example.com/going")
    cluster.drain(first)
    cluster.patch("node", first, {"metadata": {"annotations": {"example.com/note": "x"}}})
    scheduled = {"conditions": [{"type": "VMEventScheduled", "status": "True"}]}
    cluster.api.patch("node", f"{first}/status", {"status": scheduled}, style="strategic-merge")
    cluster.node(second).shut_down()
    cluster.node(third).power_off()
    cluster.kubectl("delete", "node", third)

    cluster.end()
    cluster.begin()

    for name in first, second, third:
        node = cluster.get("node", name)
        assert node["spec"] == {}
        assert "example.com/note" not in node["metadata"].get("annotations", {})
        assert [(c["type"], c["status"]) for c in node["status"]["conditions"]] == [
            ("Ready", "True")
        ]
        assert cluster.node(name).powered
