"""Checks the library's own distribution, and the lock files from which the image is built."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import children

ROOT = Path(__file__).parents[2]
FULL = tomllib.loads((ROOT / "pyproject.toml").read_text())
LIBRARY = tomllib.loads((ROOT / "sdk" / "pyproject.toml").read_text())
LOCKS = {
    "image.txt": ("laststep (pyproject.toml)", FULL["project"]["dependencies"]),
    "build.txt": ("-r requirements/build.in", FULL["build-system"]["requires"]),
}
SCRIPT = """
import laststep, types
state = types.SimpleNamespace(save=print, load=print)
print(*laststep.join(state).steps(3))
"""


def lock_entries(file):
    """Returns the text of each pin in a lock file, with its hashes and its `via` comment."""
    return re.split(r"\n(?=\w)", (ROOT / "requirements" / file).read_text())[1:]


def disagreements(entries, origin, requirements):
    """Returns the names of the direct requirements that are not pinned as they are required."""
    pins = [re.match(r"(\S+)==(\S+)", entry).groups() for entry in entries if origin in entry]
    wanted = {canonicalize_name(each.name): each for each in map(Requirement, requirements)}
    unfit = {name for name, pin in pins if name not in wanted or pin not in wanted[name].specifier}
    return unfit | (wanted.keys() - dict(pins).keys())


@pytest.mark.parametrize("file", LOCKS)
def test_the_lock_file_agrees_with_pyproject(file):
    assert not disagreements(lock_entries(file), *LOCKS[file]), "run `make lock`"


def test_an_added_a_removed_and_a_tightened_requirement_each_disagree_with_the_lock_file():
    origin, requirements = LOCKS["image.txt"]
    edited = [each for each in requirements if not each.startswith(("kopf", "rich"))]
    edited += ["kopf<1", "numpy"]
    assert disagreements(lock_entries("image.txt"), origin, edited) == {"kopf", "numpy", "rich"}


@pytest.mark.parametrize("file", LOCKS)
def test_the_lock_file_has_hashes_and_names_no_registry(file):
    assert all("--hash=sha256:" in entry for entry in lock_entries(file))
    assert not re.search(r"://|^-", (ROOT / "requirements" / file).read_text(), re.MULTILINE)


def test_the_library_has_the_version_and_the_framework_extras_of_the_full_distribution():
    extras = dict(FULL["project"]["optional-dependencies"])
    del extras["test"]
    assert LIBRARY["project"]["optional-dependencies"] == extras
    assert LIBRARY["project"]["version"] == FULL["project"]["version"]


@pytest.mark.parametrize("project", [FULL["project"], LIBRARY["project"]], ids=["full", "library"])
def test_no_distribution_depends_on_one_of_ours_by_name(project):
    """Ours are not on PyPI, so pip would fetch whatever a stranger has put there."""
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    assert not [each for names in lists for each in names if each.lower().startswith("laststep")]


def test_the_library_installs_alone_and_runs_on_python_3_10(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, ROOT / "sdk"], check=True)
    home = tmp_path / "environment"
    subprocess.run([children.find("python3.10"), "-m", "venv", "--without-pip", home], check=True)
    python = home / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-compile"]
    subprocess.run([*pip, *tmp_path.glob("*.whl")], check=True)

    (packages,) = home.glob("lib/python3.10/site-packages")
    installed = {each.name.partition("-")[0] for each in packages.iterdir()}
    assert installed == {"laststep", "laststep_common", "laststep_sdk"}
    printed = subprocess.check_output([python, "-I", "-c", SCRIPT], cwd=tmp_path, text=True)
    assert printed.split() == ["0", "1", "2"]
