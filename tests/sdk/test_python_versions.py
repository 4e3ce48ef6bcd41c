"""The library works on the standard library alone, on this Python and on Python 3.10."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sdk import loop_exits
from tests.sidecar.rig import LIBRARY
from tests.support import children

ADAPTERS = {"torch", "jax", "transformers", "lightning", "dcp", "megatron"}


@pytest.fixture(params=["python", "python3.10"])
def python(request):
    def run(*arguments):
        command = [children.find(request.param), "-S", "-B", *arguments]
        done = subprocess.run(command, env={"PYTHONPATH": LIBRARY}, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def core_files():
    package = LIBRARY / "laststep"
    found = package.rglob("*.py")
    core = [f for f in found if Path(f.relative_to(package).parts[0]).stem not in ADAPTERS]
    return [*core, *(LIBRARY / "laststep_common").rglob("*.py")]


def test_break_and_return_finish_the_job_and_an_exception_never_does(python):
    assert json.loads(python(loop_exits.__file__)) == {
        f"{way} / {wrapper}": [way in loop_exits.ON_PURPOSE]
        for way in {**loop_exits.ON_PURPOSE, **loop_exits.BY_ERROR}
        for wrapper in loop_exits.WRAPPERS
    }


def test_the_library_and_its_messages_work_with_no_package_installed(python):
    script = (
        "import laststep.launcher.supervisor\n"
        "from laststep_common.protocol import codec as wire, messages as p\n"
        "orders = p.RankOrders(resume=p.Committed('u', 'n', 1, 'final', 2, stop=p.Stop(3, 'é')),"
        " decisions=(p.Decision(1, 2, 'hint'),))\n"
        "print(wire.decode(p.RankOrders, b'{\"new\":1,' + wire.encode(orders)[1:]) == orders)"
    )
    assert python("-c", script) == "True\n"


def test_the_library_imports_nothing_but_the_standard_library():
    imported = set()
    for file in core_files():
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {"laststep", "laststep_common"}
