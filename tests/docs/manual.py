"""Finds the manual's pages and the code in them, so that tests can run it as it is written."""

import os
import re
import subprocess
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, ROOT / "examples/README.md"]
_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """Returns the text of each fenced block of that language on the page."""
    found = _FENCE.findall((ROOT / page).read_text())
    return [textwrap.dedent(text) for _, kind, text in found if kind == language]


def prose(page):
    """Returns the page's text without its fenced blocks."""
    return _FENCE.sub("", page.read_text())


def lines(page):
    """Returns every shell command on the page, each on one line and without its comment."""
    typed = re.findall(r"^\$ (.*\n)", "".join(blocks(page, "console")), re.MULTILINE)
    text = re.sub(r" *\\\n *", " ", "".join(blocks(page, "sh") + typed))
    return [line.partition(" # ")[0].strip() for line in text.splitlines()]


def line(page, words):
    """Returns the only shell command on the page that contains `words`."""
    [found] = (each for each in lines(page) if words in each)
    return found


def block(page, language, words):
    """Returns the only block of that language on the page that contains `words`."""
    [found] = (each for each in blocks(page, language) if words in each)
    return found


def shell(commands, folder=ROOT, **environment):
    """Runs the commands in bash and returns their output. A command that fails fails the test."""
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", commands],
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{commands}\n{done.stdout}{done.stderr}"
    return done.stdout
