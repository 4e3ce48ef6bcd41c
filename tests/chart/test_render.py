import json
import re
import tomllib

import pytest
import yaml

from laststep_operator.api.names import JOB_LABEL
from laststep_operator.settings import Settings
from tests.chart.helm import AGENT, CHART, EXTERNAL, MODES, ROOT, bundled, external, helm, render

OPERATOR = ("Deployment", "laststep-operator")
ETCD = ("StatefulSet", "laststep-etcd")


def pod(workload):
    return workload["spec"]["template"]["spec"]


def environment(objects):
    variables = pod(objects[OPERATOR])["containers"][0]["env"]
    return {v["name"]: v.get("value") or v["valueFrom"].get("secretKeyRef") for v in variables}


@pytest.fixture(scope="module")
def default():
    return render()


@pytest.mark.parametrize("mode", MODES)
def test_the_chart_passes_helm_lint(mode):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=MODES[mode]).stdout


def test_the_chart_has_the_version_of_the_wheel():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert chart["version"] == chart["appVersion"] == version


def test_the_operator_manages_the_bundled_store(default):
    env = environment(default)
    assert env["LASTSTEP_STORE_ENDPOINTS"].split(",") == [
        f"https://laststep-etcd-{i}.laststep-etcd.system.svc:2379" for i in range(3)
    ]
    assert env["LASTSTEP_STORE_MANAGE_AUTH"] == "true"
    assert env["LASTSTEP_STORE_PASSWORD"] == {"name": "laststep-etcd", "key": "password"}
    # The operator copies its client key into users' namespaces, and this one would make a peer.
    assert "LASTSTEP_STORE_KEY" not in env
    assert env["LASTSTEP_IMAGE"] == pod(default[OPERATOR])["containers"][0]["image"]


def test_by_default_the_store_is_durable_and_there_is_no_agent(default):
    assert default[ETCD]["spec"]["replicas"] == 3
    assert default[ETCD]["spec"]["volumeClaimTemplates"][0]["metadata"]["name"] == "data"
    assert default["PodDisruptionBudget", "laststep-etcd"]["spec"]["maxUnavailable"] == 1
    assert not [name for _, name in default if "agent" in name]


def test_a_single_member_does_not_block_a_drain():
    objects = render(MODES["small"])
    assert ("PodDisruptionBudget", "laststep-etcd") not in objects
    assert {"name": "data", "emptyDir": {}} in pod(objects[ETCD])["volumes"]
    assert "volumeClaimTemplates" not in objects[ETCD]["spec"]


@pytest.mark.parametrize("store", ["default", "own-secret", "external"])
def test_rendering_is_repeatable(store):
    values = MODES[store] | MODES["agent"] | MODES["scoped"] | MODES["locked-down"]
    first, second = (helm("template", CHART, values=values).stdout for _ in range(2))
    assert first == second


def test_an_existing_secret_replaces_the_generated_one():
    objects = render(MODES["own-secret"])
    assert "initContainers" not in pod(objects[OPERATOR])
    assert "secrets" not in json.dumps(objects["Role", "laststep-operator"])
    assert environment(objects)["LASTSTEP_STORE_CA"] == {"name": "mine", "key": "ca.crt"}


def test_an_external_store_replaces_the_bundled_one():
    objects = render(EXTERNAL)
    assert not [name for _, name in objects if "etcd" in name]
    env = environment(objects)
    assert env["LASTSTEP_STORE_ENDPOINTS"] == "https://a.test:2379,https://b.test:2379"
    assert env["LASTSTEP_STORE_PASSWORD"] == {"name": "mine", "key": "password", "optional": False}
    assert env["LASTSTEP_STORE_CERT"] == {"name": "mine", "key": "tls.crt", "optional": True}
    assert "LASTSTEP_STORE_MANAGE_AUTH" not in env


@pytest.mark.parametrize(
    ("repository", "path"),
    [("laststep", "laststep"), ("team/laststep", "team/laststep"), ("localhost:5000/a/b", "a/b")],
)
def test_a_mirror_replaces_the_registry_of_every_image(repository, path):
    digest = "sha256:" + "0" * 64
    image = {"repository": repository, "tag": "1", "digest": digest}
    objects = render(AGENT | {"global": {"imageRegistry": "m.test/cache/"}, "image": image})
    assert set(re.findall(r'image\\?": ?\\?"([^"\\]+)', json.dumps(list(objects.values())))) == {
        f"m.test/cache/{path}:1@{digest}",
        "m.test/cache/etcd-development/etcd:v3.6.14",
    }
    assert environment(objects)["LASTSTEP_IMAGE"] == f"m.test/cache/{path}:1@{digest}"


def test_common_labels_are_on_everything_but_in_no_selector(default):
    objects = render(MODES["locked-down"])
    assert {each["metadata"]["labels"].get("team") for each in objects.values()} == {"ml"}
    for workload in OPERATOR, ETCD:
        assert objects[workload]["spec"]["selector"] == default[workload]["spec"]["selector"]


def test_the_network_policy_opens_the_store_to_its_clients_alone():
    objects = render(MODES["locked-down"])
    rules = objects["NetworkPolicy", "laststep-etcd"]["spec"]["ingress"]

    def peers(port):
        return [peer for rule in rules if {"port": port} in rule["ports"] for peer in rule["from"]]

    members, operator = ({"podSelector": objects[w]["spec"]["selector"]} for w in (ETCD, OPERATOR))
    workers = {"matchExpressions": [{"key": JOB_LABEL, "operator": "Exists"}]}
    assert peers(2380) == [members]
    assert peers(2379) == [
        members,
        operator,
        {"podSelector": workers, "namespaceSelector": {}},
        {"ipBlock": {"cidr": "10.0.0.0/16"}},
    ]


def settings(objects):
    given = {name: text for name, text in environment(objects).items() if isinstance(text, str)}
    pod_fields = {"LASTSTEP_OPERATOR_NAMESPACE": "system", "LASTSTEP_OPERATOR_POD": "a"}
    login = {"LASTSTEP_STORE_USERNAME": "root", "LASTSTEP_STORE_PASSWORD": "a"}
    return Settings.from_environ(given | pod_fields | login)


def test_by_default_jobs_are_isolated_and_only_monitoring_namespaces_read_metrics(default):
    policy = default["NetworkPolicy", "laststep-operator"]["spec"]
    [rule] = policy["ingress"]
    [names] = rule["from"][0]["namespaceSelector"]["matchExpressions"]
    assert {"system", "monitoring"} <= set(names["values"]) and "default" not in names["values"]
    assert policy["policyTypes"] == ["Ingress"]
    isolation = settings(default).isolation
    assert (isolation.enabled, isolation.metrics_from) == (True, rule["from"])


def test_the_network_settings_and_the_quota_reach_the_operator():
    peers = [{"ipBlock": {"cidr": "10.0.0.0/8"}}]
    values = {"networkPolicy": {"isolateJobs": False, "metricsFrom": peers}}
    given = settings(render(values | bundled(config={"quota-backend-bytes": 8 << 30})))
    assert (given.isolation.enabled, given.isolation.metrics_from) == (False, peers)
    assert given.store_quota_bytes == 8 << 30
    values = external(**EXTERNAL["store"]["external"], quotaBytes=4 << 30)
    assert settings(render(values)).store_quota_bytes == 4 << 30


def test_the_manual_lists_every_value():
    def leaves(values, prefix=""):
        for key, value in values.items():
            opaque = key in ("config", "resources", "nodeSelector", "podSecurityContext")
            if isinstance(value, dict) and value and not opaque:
                yield from leaves(value, f"{prefix}{key}.")
            else:
                yield prefix + key

    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    names = leaves(yaml.safe_load((CHART / "values.yaml").read_text()))
    assert [n for n in names if not re.search(rf"[`.]{n.rpartition('.')[2]}\b", manual)] == []


def test_notices_reach_the_operator():
    notices = {
        "taints": [{"key": "example.com/reclaim", "leadSeconds": 120}],
        "conditions": [{"type": "GpuDegraded", "hint": True}],
    }
    assert json.loads(environment(render({"notices": notices}))["LASTSTEP_NOTICES"]) == notices


def test_the_scope_and_the_limit_reach_the_operator(default):
    env = environment(render({"namespaces": ["a", "123"], "operator": {"maxRunningJobs": 10**6}}))
    assert (env["LASTSTEP_NAMESPACES"], env["LASTSTEP_MAX_RUNNING_JOBS"]) == ("a,123", "1000000")
    assert "LASTSTEP_NAMESPACES" not in environment(default)


def test_each_component_takes_the_usual_pod_settings():
    placed = {"priorityClassName": "high", "nodeSelector": {"kubernetes.io/os": "linux", "a": "b"}}
    tolerant = placed | {"tolerations": [{"key": "system", "operator": "Exists"}]}
    limits, secrets = {"memory": "1Gi"}, [{"name": "registry"}]
    sized = {"resources": {"limits": limits}}
    values = bundled(**tolerant, **sized) | {"operator": tolerant | sized}
    values |= {"nodeAgent": AGENT["nodeAgent"] | placed | sized, "imagePullSecrets": secrets}
    objects = render(values)
    agent = "DaemonSet", "laststep-node-agent"
    for workload, given in {OPERATOR: tolerant, ETCD: tolerant, agent: placed}.items():
        spec = pod(objects[workload])
        assert spec == spec | given | {"imagePullSecrets": secrets}
        for container in spec["containers"] + spec.get("initContainers", []):
            if container["name"] != "secure":
                assert container["resources"]["limits"] == limits


def test_a_changed_etcd_setting_restarts_the_members(default):
    changed = render(bundled(config={"quota-backend-bytes": 4 * 2**30}))
    config = json.loads(changed["ConfigMap", "laststep-etcd"]["data"]["laststep-etcd-2.json"])
    assert config["quota-backend-bytes"] == 4 * 2**30
    assert config["auto-compaction-retention"] == "1m"
    assert changed[ETCD]["spec"]["template"] != default[ETCD]["spec"]["template"]


def test_an_affinity_replaces_the_default():
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": []}}
    objects = render(bundled(affinity=affinity) | {"operator": {"affinity": affinity}})
    assert pod(objects[ETCD])["affinity"] == pod(objects[OPERATOR])["affinity"] == affinity


def test_the_agent_runs_on_every_node_with_its_own_account():
    agent = pod(render(AGENT)["DaemonSet", "laststep-node-agent"])
    assert agent["containers"][0]["command"][-2:] == ["--cloud", "aws"]
    assert agent["hostNetwork"] is True
    assert agent["tolerations"] == [{"operator": "Exists"}]
    assert agent["serviceAccountName"] == "laststep-node-agent"


@pytest.mark.parametrize("files", [["values.yaml"], ["values.yaml", "values-emulated.yaml"]])
def test_the_kubelet_suite_keeps_the_system_off_the_workers_nodes(files):
    flags = [f"--values={ROOT / 'tests/kubelet' / name}" for name in files]
    own_store = '--set-json=store.external={"endpoints": [], "existingSecret": ""}'
    objects = render(flags=flags) | render(flags=[*flags, own_store])
    for workload in OPERATOR, ETCD:
        assert "node-role.kubernetes.io/control-plane" in pod(objects[workload])["nodeSelector"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"operater": {}}, "operater"),
        ({"operator": {"replicas": "two"}}, "/operator/replicas"),
        ({"image": {"pullPolicy": "Sometimes"}}, "/image/pullPolicy"),
        ({"image": {"tag": 1.10}}, "/image/tag"),
        ({"nodeAgent": {"enabled": True}}, "/nodeAgent/cloud"),
        ({"nodeAgent": {"enabled": True, "cloud": "ibm"}}, "/nodeAgent/cloud"),
        ({"notices": {"taints": [{"hint": True}]}}, "/notices/taints/0"),
        ({"notices": {"taints": [{"key": "a=b:NoSchedule"}]}}, "/notices/taints/0/key"),
        ({"notices": {"conditions": [{"type": "A", "leadSeconds": -1}]}}, "leadSeconds"),
        ({"image": {"digest": "abc"}}, "/image/digest"),
        ({"global": {"imageRegistry": "https://m.test"}}, "/global/imageRegistry"),
        ({"commonLabels": {"app.kubernetes.io/name": "x"}}, "app.kubernetes.io/name"),
        ({"networkPolicy": {"storeFrom": [{"cidr": "10.0.0.0/8"}]}}, "/networkPolicy/storeFrom/0"),
        ({"namespaces": "a,b"}, "/namespaces"),
        ({"namespaces": ["Team A"]}, "/namespaces/0"),
        ({"operator": {"maxRunningJobs": 0}}, "/operator/maxRunningJobs"),
        (bundled(members=2), "/store/bundled/members"),
        (bundled(persistence={"size": "8GB"}), "/store/bundled/persistence/size"),
        (bundled(config={"data-dir": "/elsewhere"}), "store.bundled.config.data-dir"),
        (external(endpoints=["https://a.test:2379"]), "/store/external/existingSecret"),
        (external(existingSecret="mine"), "/store/external/endpoints"),
        (external(endpoints=["a.test:2379"], existingSecret="mine"), "/store/external/endpoints/0"),
    ],
)
def test_bad_values_are_refused_by_name(values, named):
    result = helm("template", CHART, values=values, check=False)
    assert result.returncode != 0
    assert named in result.stderr
