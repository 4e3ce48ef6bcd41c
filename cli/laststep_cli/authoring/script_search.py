"""Finds out how a command trains, by reading its scripts. It runs and imports none of them."""

import ast
import importlib.util
import shutil
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from laststep_common.invocation import SHELLS
from laststep_operator.api import launchers

SHELL_SUFFIXES = (".sh", ".bash")
_MAX_FILES = 300
_MAX_FILE_BYTES = 2**20
_WITH_TRAINERS = {"transformers", "trl", "sentence_transformers", "lightning", "pytorch_lightning"}
"""The packages whose classes named `*Trainer` are, or extend, one that laststep can attach to."""
_NOT_SEARCHED = {*_WITH_TRAINERS, "accelerate", "deepspeed", "laststep", "torch"}


@dataclass(frozen=True)
class Findings:
    """What a command's scripts, and the modules of their own project, have shown."""

    programs: list[list[str]]
    """Each program that the command or its shell scripts run, with its arguments."""
    was_read: bool
    """Whether any of the command's Python source was found on this machine."""
    uses_laststep: bool
    uses_trainer: bool


def search(command: Sequence[str]) -> Findings:
    """Reads the scripts that a command runs, and the modules that they import from beside them."""
    programs = list(_programs(command, set()))
    pending = [start for words in programs for start in _entry_points(words)]
    seen: set[Path] = set()
    names: set[str] = set()
    while pending and len(seen) < _MAX_FILES:
        file, roots = pending.pop(0)
        if file not in seen:
            seen.add(file)
            found = referenced_names(_read(file), _package_of(file, roots))
            names |= found
            pending += [(each, roots) for name in sorted(found) for each in _files_of(name, roots)]
    return Findings(
        programs,
        was_read=bool(names),
        uses_laststep=any(name.partition(".")[0] == "laststep" for name in names),
        uses_trainer=any(map(launchers.is_trl, programs)) or any(map(_is_trainer, names)),
    )


def referenced_names(source: str, package: Sequence[str] = ()) -> set[str]:
    """Returns the full names of what Python source imports, and of the attributes used from that.

    After `import lightning as L`, `L.Trainer` gives `lightning.Trainer`. `package` has the parts of
    the name of the source's package, for relative imports. Other text than Python gives no names.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return set()
    names, bound = set(), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                bound[alias.asname or top] = alias.name if alias.asname else top
                names.add(alias.name)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else ()
            for alias in node.names:
                name = ".".join(filter(None, [*above, node.module, alias.name]))
                bound[alias.asname or alias.name] = name
                names.add(name)
    for node in nodes:
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if attributes and isinstance(node, ast.Name) and node.id in bound:
            names.add(".".join([bound[node.id], *attributes]))
    return names


def _is_trainer(name: str) -> bool:
    package, *parts = name.split(".")
    return package in _WITH_TRAINERS and any(p.endswith(("Trainer", "LightningCLI")) for p in parts)


def _programs(command: Sequence[str], seen: set[str]) -> Iterator[list[str]]:
    """Yields the programs that a command runs, with those of a shell script in its place."""
    for words in launchers.programs(command):
        candidates = words[1:] if Path(words[0]).name in SHELLS else words[:1]
        script = next((word for word in candidates if word.endswith(SHELL_SUFFIXES)), None)
        if script is None:
            yield words
        elif script not in seen:
            seen.add(script)
            yield from _programs(["bash", "-c", _read(Path(script))], seen)


def _entry_points(words: list[str]) -> Iterator[tuple[Path, list[Path]]]:
    """Yields the Python files that a program starts in, each with the folders of its project."""
    if not (launchers.is_python(words[0]) or launchers.is_launcher(words)):
        if found := shutil.which(words[0]):  # a console command imports its package's `main`
            file = Path(found)
            installed = [root for name in referenced_names(_read(file)) for root in _roots(name)]
            yield file, [file.parent, *installed]
        return
    for option, word in pairwise(words):
        if word.endswith(".py"):
            yield Path(word), [Path(word).parent, Path()]
            return
        if option in ("-m", "--module") and word.partition(".")[0] not in _NOT_SEARCHED:
            roots = [Path(), *_roots(word)]
            yield from ((file, roots) for file in _files_of(f"{word}.__main__", roots))
            return


def _roots(name: str) -> list[Path]:
    """Returns the installed package that holds a module, as its folder, if this Python has it."""
    top = name.partition(".")[0]
    spec = importlib.util.find_spec(top) if top.isidentifier() and top != "__main__" else None
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _files_of(name: str, roots: list[Path]) -> Iterator[Path]:
    """Yields the source files that an import of `name` would run from these folders.

    A folder is either one that holds top-level modules, or the top-level package itself.
    """
    parts = name.split(".")
    if parts[0] in _NOT_SEARCHED:
        return
    for root in roots:
        for base in (root, root.parent) if root.name == parts[0] else (root,):
            for count in range(1, len(parts) + 1):
                path = base.joinpath(*parts[:count])
                yield from filter(Path.is_file, [Path(f"{path}.py"), path / "__init__.py"])


def _package_of(file: Path, roots: list[Path]) -> tuple[str, ...]:
    """Returns the parts of the name of the package that holds a file."""
    for root in roots:
        if file.is_relative_to(root) and file.is_absolute() == root.is_absolute():
            is_package = (root / "__init__.py").is_file()
            return file.parent.relative_to(root.parent if is_package else root).parts
    return ()


def _read(file: Path) -> str:
    try:
        with file.open(errors="replace") as opened:
            return opened.read(_MAX_FILE_BYTES)
    except OSError:
        return ""
