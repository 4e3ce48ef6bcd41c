import io
import json
import textwrap
from pathlib import Path

import pytest
import yaml

from laststep_cli.manifests import MAX_BYTES, read_jobs
from laststep_operator.api.job import InvalidJob, parse_job
from tests.cli import kubectl

JOB = """\
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  name: gpt
spec:
  workers: 2
  template:
    spec:
      containers:
        - name: trainer
          command: [python, café.py]
"""
BODY = yaml.safe_load(JOB)
CLAIM = "apiVersion: v1\nkind: PersistentVolumeClaim\nmetadata: {name: c}\n"
LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content):
        Path("job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_jobs(Path("job.yaml"))

    return read


SAME = {
    "plain": JOB,
    "crlf": JOB.replace("\n", "\r\n"),
    "bom": JOB.encode("utf-8-sig"),
    "utf-16": JOB.replace("\n", "\r\n").encode("utf-16"),
    "json": json.dumps(BODY),
    "json with tabs": json.dumps(BODY, indent="\t"),
    "tabs after values": JOB.replace("workers: 2", "workers:\t2\t# two"),
    "other documents": f"# top\n---\n{CLAIM}---\n---\n{JOB}...\n---\n# end\n",
    "another project's kind": f"apiVersion: x.io/v1\nkind: TrainingJob\n---\n{JOB}",
    "list": json.dumps({"kind": "List", "items": [yaml.safe_load(CLAIM), BODY]}),
    "nulls": JOB + "          env:\n  checkpoint: ~\n  suspend: null\n",
    "whole float": JOB.replace("workers: 2", "workers: 2.0"),
    "exponent": JOB.replace("workers: 2", "workers: 2e0"),
    "merge": JOB.replace("  workers: 2", "  <<: {workers: 5}\n  workers: 2"),
    "anchor": "apiVersion: v1\nkind: List\nx: &job\n"
    + textwrap.indent(JOB, "  ")
    + "items: [{<<: *job}]\n",
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_every_form_gives_the_same_job(read, content):
    assert read(content) == [parse_job(BODY)]


JSON = json.dumps(BODY)
ROCKET = JSON.replace("caf", '\\ud83d\\ude80\x7f\\"\\\\')
TYPED = {"apiVersion": "laststep.dev/v1", "kind": "TrainingJobList"}
NUMBERS = "010 0o10 0X10 0b10 1_0 +2 08 2. .2e1 1e001 -0"
TEXTS = "1.2.3, 0x, 1e, -, 1e400, 0o8, nULL, <<, 2001-01-01T00:00:00Z, _1, !!str 1"
JUDGED = {name: SAME[name] for name in ("crlf", "bom", "utf-16", "other documents", "anchor")} | {
    "json objects in a row": f"{JSON}\n{JSON}{JSON}\n".encode("utf-16"),
    "yaml after json": f"{JSON}\n---\n{JOB}",
    "json with a bom and escapes": ROCKET.replace("/v1", "\\/v1").encode("utf-8-sig"),
    "kyaml": "---\n" + yaml.dump(BODY, default_flow_style=True),
    "joined files with boms": f"\ufeff{JOB}---\n\ufeff{JOB}",
    "a merge below a key": JOB.replace(
        "workers: 2", "workers: 2\n  <<: [{workers: 5}, {workers: 6}]"
    ),
    "an anchor set twice": JOB.replace("gpt", "&a gpt").replace(": 2", ": &a 2\n  maxFailures: *a"),
    "a typed list": json.dumps(
        TYPED | {"items": [{key: BODY[key] for key in ("metadata", "spec")}]}
    ),
    "no last newline": JOB + "          args:\n            - |\n              x",
    "numbers": "---\n".join(
        JOB.replace("workers: 2", f"maxFailures: {n}") for n in NUMBERS.split()
    ),
    "no numbers": JOB + f"          args: [{TEXTS}]\n",
    "keys": JOB.replace("name: gpt", "name: gpt\n  labels: {010: a, 1.50: b, y: c, 1e3: d}"),
}


@pytest.mark.parametrize("content", JUDGED.values(), ids=JUDGED)
def test_kubectl_reads_the_same_jobs(read, content):
    jobs = read(content)
    objects = kubectl.objects_in(Path("job.yaml").absolute())
    assert jobs == [parse_job(each) for each in objects if each["kind"] == "TrainingJob"]


def test_several_jobs_come_in_order_with_their_namespaces(read):
    other = JOB.replace("name: gpt", "name: other\n  namespace: team")
    names = [(job.metadata.namespace, job.metadata.name) for job in read(f"{JOB}---\n{other}")]
    assert names == [("default", "gpt"), ("team", "other")]


def test_what_looks_like_a_date_or_a_time_is_text(read):
    (job,) = read(JOB + "          args: [2026-01-02, 12:30, =]\n")
    assert job.spec.trainer["args"] == ["2026-01-02", "12:30", "="]


def test_json_may_escape_any_character(read):
    (job,) = read(json.dumps(yaml.safe_load(JOB.replace("café", "🚀"))))
    assert job.spec.command == ["python", "🚀.py"]


def test_a_dash_reads_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(JOB.encode())))
    assert read_jobs(Path("-")) == [parse_job(BODY)]


REFUSED = [
    (JOB.replace("workers: 2", "workers: 0"), "job.yaml:6: spec.workers: must be at least 1"),
    (f"{CLAIM}---\n{JOB}  worker: 1\n", "job.yaml:16: spec.worker: unknown field; did you mean"),
    (JOB.replace("command", "comand"), "job.yaml:10: spec.template.spec.containers[0].command"),
    (JOB + "          args: [--lr, 3e-4]\n", "job.yaml:12: spec.template.spec.containers[0].args"),
    (JOB + "          args: [y]\n", "args[0]: must be a string, not true: put it in quotes"),
    (JOB + "  workers: 3\n", "job.yaml:12: the key 'workers' is given twice"),
    (JOB.replace("  workers", "\tworkers"), r"'\tworkers: 2'"),
    (JOB.replace("café.py]", "café.py"), "job.yaml:12: while parsing a flow sequence"),
    (JOB.replace("gpt", "{{ .Values.name }}"), "job.yaml:4: a key must be plain text"),
    (JOB.replace("TrainingJob", "Trainingjob"), "job.yaml:2: kind: must be 'TrainingJob'"),
    (JOB.replace("laststep.dev/v1", "v1"), "job.yaml:1: apiVersion: must be 'laststep.dev/v1'"),
    (JOB.replace("gpt", "!!python/name:os.getcwd"), "job.yaml:4: a manifest cannot hold the tag"),
    (JOB.replace("workers: 2", "workers: !!int two"), "job.yaml:6: "),
    (JOB + "          image: .inf\n", "job.yaml:12: "),
    (JOB + "          image: !!set {a}\n", "job.yaml:12: "),
    (JOB.encode("cp1252"), "job.yaml: is not text in UTF-8"),
    (CLAIM, "job.yaml: holds no object of kind TrainingJob"),
    ("", "job.yaml: holds no object of kind TrainingJob"),
    ("just words", "job.yaml:1: this is not a Kubernetes object"),
    (f"{JOB}---\nname: x\n", "job.yaml:13: this is not a Kubernetes object"),
    (f"{CLAIM}---\n{JOB}\x1a", "job.yaml:16: control characters"),
    (json.dumps(BODY) + "\n" + json.dumps(BODY | {"spec": 1}), "job.yaml:2: spec: must be a map"),
    (f"{JSON}\n{JSON}\n---\n{JOB}", "job.yaml:3: only JSON can follow"),
    (JOB + "#" * MAX_BYTES, "job.yaml: is larger than the limit of 3 MiB"),
    (LAUGHS, "too many values"),
    ("a: &a [*a]", "too many values or levels"),
    ("- " * 900 + "x", "nested too deeply"),
    ("[" * 100_000, "nest"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[row[1] for row in REFUSED])
def test_refusals_name_the_place_and_the_cause(read, content, message):
    with pytest.raises(InvalidJob) as refusal:
        read(content)
    assert message in str(refusal.value)


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("", "Is a directory")])
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, name, cause):
    with pytest.raises(InvalidJob, match=cause):
        read_jobs(tmp_path / name)
