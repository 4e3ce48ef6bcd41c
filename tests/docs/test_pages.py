"""The manual's links, commands and snippets agree with the product."""

import ast
import importlib.util
import itertools
import json
import re
import shlex

import jsonschema
import pytest
import typer.main
import yaml

from laststep_cli.main import app
from laststep_operator.api.codegen import crd
from laststep_operator.api.job import parse_job
from tests.chart.helm import CHART, helm
from tests.compatibility import surface
from tests.docs.manual import MANUAL, PAGES, ROOT, blocks, lines, prose
from tests.operator.api.jobs import manifest

VALUES = yaml.safe_load((CHART / "values.yaml").read_text())
FIELDS = crd.root_schema()["properties"]


def commands(*program):
    """Returns the arguments of each use of a program in the manual, as test parameters."""
    found = []
    for page in PAGES:
        for line in lines(page):
            for part in re.split(r" (?:\||&&|>) ", line):
                if match := re.match(rf"(?:kubectl )?{re.escape(' '.join(program))} (.*)", part):
                    found.append(pytest.param(shlex.split(match[1]), id=f"{page.name}: {part}"))
    assert found
    return found


def merged(base, given):
    """Returns `base` with the partial manifest or chart values in `given` laid over it."""
    if isinstance(base, list) and isinstance(given, list) and base and given:
        return [merged(base[0], given[0]), *given[1:]]  # A snippet may show part of the trainer.
    if not (isinstance(base, dict) and isinstance(given, dict)):
        return given
    return base | {key: merged(base.get(key), value) for key, value in given.items()}


every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@every_page
def test_links_lead_somewhere(page):
    def exists(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not anchor or not target.exists():
            return target.exists()
        headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]

    links = re.findall(r"\]\((?!https?:)([^)]+)", prose(page))
    assert [link for link in links if not exists(link)] == []


@every_page
def test_the_fields_that_a_page_names_exist(page):
    def exists(path):
        fields = FIELDS
        for name in path.split("."):
            if name not in fields:
                return False
            if name == "template" or "properties" not in fields[name]:
                return True
            fields = fields[name]["properties"]
        return True

    named = re.findall(r"`\.?((?:spec|status)(?:\.\w+)+)", prose(page))
    of_nodes = {"spec.unschedulable"}
    assert [path for path in named if path not in of_nodes and not exists(path)] == []


@every_page
def test_yaml_is_a_valid_job_or_part_of_one_or_valid_values(page):
    values_schema = json.loads((CHART / "values.schema.json").read_text())
    spec_fields = FIELDS["spec"]["properties"].keys()
    for body in filter(
        None, (d for text in blocks(page, "yaml") for d in yaml.safe_load_all(text))
    ):
        if not isinstance(body, dict) or body.get("kind", "TrainingJob") != "TrainingJob":
            continue
        if "kind" in body:
            parse_job(body)
        elif "spec" in body:
            parse_job(merged(manifest(), body))
        elif body.keys() & spec_fields:
            parse_job(merged(manifest(), {"spec": body}))
        elif body.keys() & VALUES.keys():
            jsonschema.validate(merged(VALUES, body), values_schema)
        else:
            scheduling = {"nodeSelector", "tolerations", "serviceAccountName", "affinity"}
            assert body.keys() <= {*scheduling, "containers"}


def test_python_parses_and_uses_only_public_names():
    public = set(surface.library()) | {f"library {module}" for module in surface.LIBRARY}
    used = {
        re.sub(r"^job\.", "laststep.Job.", name)
        for page in PAGES
        for text in blocks(page, "python")
        for node in ast.walk(ast.parse(text, page.name))
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"job\.\w+|laststep(\.\w+)+", name := ast.unparse(node))
    }
    assert "laststep.Job.steps" in used
    assert sorted(name for name in used if f"library {name}" not in public) == []


@pytest.mark.parametrize("arguments", commands("laststep"))
def test_laststep_takes_these_arguments(arguments):
    group = typer.main.get_command(app)
    group.commands[arguments[0]].make_context(arguments[0], arguments[1:])
    assert [a for a in arguments if a.startswith("examples/") and not (ROOT / a).exists()] == []


@pytest.mark.parametrize("arguments", commands("make"))
def test_make_has_the_target(arguments):
    assert re.search(rf"^{arguments[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)


def test_the_modules_to_run_exist():
    text = "".join(page.read_text() for page in PAGES)
    named = set(re.findall(r"python -m ((?:laststep|tests|benchmarks|monitoring)[\w.]*)", text))
    assert named
    assert [name for name in named if not importlib.util.find_spec(name)] == []


@pytest.mark.parametrize("arguments", commands("helm", "install") + commands("helm", "upgrade"))
def test_the_chart_takes_these_values(arguments):
    settings = [value for flag, value in itertools.pairwise(arguments) if flag == "--set"]
    release, chart = arguments[:2]
    assert helm("template", release, ROOT / chart, *(f"--set={each}" for each in settings)).stdout


def test_the_tests_that_back_the_guarantees_exist():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs/concepts/guarantees.md").read_text())
    assert named
    assert [name for name in named if f"def {name}(" not in sources] == []


@every_page
def test_the_files_that_a_page_names_exist(page):
    folders = "|".join(re.escape(each.name) for each in ROOT.iterdir() if each.is_dir())
    named = re.findall(rf"`((?:{folders})/[\w./-]*)`", prose(page))
    made_by_make = {"site/"}
    assert [path for path in named if path not in made_by_make and not (ROOT / path).exists()] == []


def test_the_manuals_front_page_links_to_every_page():
    front = ROOT / "docs/README.md"
    linked = {front.parent / link for link in re.findall(r"\]\(([^)#]+)", prose(front))}
    assert [page for page in MANUAL if page not in {front, *linked}] == []


def test_the_architectures_tree_names_only_paths_that_exist():
    paths, parents = [], {-2: ROOT}
    for tree in blocks("docs/architecture.md", "text")[1:]:
        for indent, name in re.findall(r"^( *)(\S+)", tree, re.MULTILINE):
            parents[len(indent)] = parents[len(indent) - 2] / name
            paths.append(parents[len(indent)])
    assert paths
    assert [path for path in paths if not path.exists()] == []
