"""The manual builds as a site, and its generated parts are complete and current."""

import re
import subprocess
import sys

import griffe
import pytest

from tests.compatibility import surface
from tests.docs import diagrams
from tests.docs.manual import ROOT


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Builds the site strictly, so that any warning fails, and returns its folder."""
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


def test_the_api_reference_has_every_exported_name(site):
    library = griffe.load("laststep", search_paths=[ROOT / "sdk"], allow_inspection=False)
    modules = library.modules_collection
    exported = [f"{path}.{name}" for path in surface.LIBRARY for name in modules[path].exports]
    page = (site / "reference/python-api.html").read_text()
    assert "laststep.join" in exported
    assert [name for name in exported if f'id="{name}"' not in page] == []


def test_no_page_links_a_font_a_style_or_a_script_from_another_host(site):
    outside = re.compile(r"<(?:link|script|img)\b[^>]*(?:href|src)=\"(?:https?:)?//")
    assert [page for page in site.rglob("*.html") if outside.search(page.read_text())] == []


def test_a_link_to_an_example_leads_to_a_copy_in_the_site(site):
    page = site / "how-to/scripts/resume-pytorch.html"
    [link] = re.findall(r'href="([^"]*examples/gpt/train[^"]*)"', page.read_text())
    assert (page.parent / link).read_text() == (ROOT / "examples/gpt/train.py").read_text()


def test_the_state_diagrams_are_current():
    stale = [path.name for path, text in diagrams.generated().items() if path.read_text() != text]
    assert stale == [], "run: python -m tests.docs.diagrams"
