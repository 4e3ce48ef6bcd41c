"""Reads the Kubernetes objects in a manifest file, as kubectl would."""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from laststep_cli import documents
from laststep_operator.api.job import InvalidJob, TrainingJob, parse_job
from laststep_operator.api.names import GROUP, KIND

MAX_BYTES = 3 * 2**20
"""The largest manifest that is read, which is the API server's limit on a request."""


@dataclass(frozen=True)
class ManifestObject:
    """A Kubernetes object, with the name of its file and the YAML node that it came from."""

    body: dict[str, Any]
    source: str
    node: yaml.Node

    @property
    def kind(self) -> str:
        """Returns the object's `kind`, or an empty string if it has none."""
        return str(self.body.get("kind") or "")

    @property
    def api_version(self) -> str:
        """Returns the object's `apiVersion`, or an empty string if it has none."""
        return str(self.body.get("apiVersion") or "")

    def locate(self, errors: str) -> str:
        """Puts `FILE:LINE:` before each line of `errors`, which must start with a field's path."""
        return "\n".join(f"{self.source}:{self._line(f)}: {f}" for f in errors.split("\n"))

    def _line(self, error: str) -> int:
        """Returns the line of the field that an error names, or else of its nearest parent."""
        node = nearest = self.node
        for part in re.findall(r"[^.\[\]]+", error.partition(": ")[0]):
            entries = documents.entries(node)
            if isinstance(node, yaml.SequenceNode):
                entries = {str(index): (item, item) for index, item in enumerate(node.value)}
            if part not in entries:
                break
            nearest, node = entries[part]
        return documents.line_of(nearest)


def read_jobs(source: Path) -> list[TrainingJob]:
    """Returns the TrainingJobs in a file, or in standard input for `-`.

    Raises `InvalidJob`, naming the file and the line, if a job is invalid or there is none.
    """
    jobs = []
    for found in filter(_is_meant_as_a_job, read_objects(source)):
        try:
            jobs.append(parse_job(found.body))
        except InvalidJob as error:
            raise InvalidJob(found.locate(str(error))) from None
    if not jobs:
        raise InvalidJob(f"{name_of(source)}: holds no object of kind {KIND}")
    return jobs


def read_objects(source: Path) -> list[ManifestObject]:
    """Returns the objects of every kind in a file, with lists unpacked, or raises `InvalidJob`."""
    name, text = name_of(source), _read(source)
    try:
        return [found for node in documents.documents(text) for found in _objects(name, node, {})]
    except documents.DocumentError as error:
        raise InvalidJob(f"{name}:{error.line}: {error.cause}{_quote(text, error.line)}") from None
    except RecursionError:
        raise InvalidJob(f"{name}: is nested too deeply") from None


def name_of(source: Path) -> str:
    """Returns the name of a manifest file for error messages, which is `standard input` for `-`."""
    return "standard input" if str(source) == "-" else str(source)


def _read(source: Path) -> str:
    """Returns the text of a file or of standard input, decoded from UTF-8 or UTF-16."""
    name = name_of(source)
    try:
        if str(source) == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with source.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InvalidJob(f"{name}: is larger than the limit of {MAX_BYTES // 2**20} MiB")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidJob(f"{name}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidJob(f"{name}: is not text in UTF-8 or UTF-16") from None


def _quote(text: str, line: int) -> str:
    """Quotes a line for an error message, escaped so that a tab or an odd space shows."""
    shown = "".join(text.split("\n")[line - 1 : line]).removesuffix("\r")[:80]
    return f": {shown!r}" if shown else ""


def _objects(source: str, node: yaml.Node, inherited: dict[str, str]) -> Iterator[ManifestObject]:
    """Yields the object in a document, or each item if the document is a list.

    `inherited` is the kind and the apiVersion for an item that has neither.
    """
    entries = {name: value for name, (_, value) in documents.entries(node).items()}
    given = {key: documents.value_of(entries[key]) for key in {"kind", "apiVersion"} & set(entries)}
    header = ManifestObject(given or inherited, source, node)
    if not isinstance(node, yaml.MappingNode) or not header.kind:
        raise documents.error_at(node, "this is not a Kubernetes object: it has no `kind`")
    if isinstance(items := entries.get("items"), yaml.SequenceNode):
        # The API server leaves the kind out of the items of a typed list.
        typed = {"kind": header.kind.removesuffix("List"), "apiVersion": header.api_version}
        for item in items.value:
            yield from _objects(source, item, typed)
    else:
        yield ManifestObject(header.body | documents.value_of(node), source, node)


def _is_meant_as_a_job(found: ManifestObject) -> bool:
    """Returns whether an object looks like a TrainingJob, even with a misspelt kind or version."""
    version = found.api_version
    return version.startswith(GROUP) or (found.kind == KIND and "." not in version)
