"""Lists the product's public surface and its stored formats, as one fact on each line.

Facts are worded so that whatever breaks a user takes one away, and whatever is new only adds some.
So what is required is a single fact: one more required field or parameter replaces it.
"""

import ast
import dataclasses
import enum
import importlib
import json
import pkgutil
import typing
from pathlib import Path

import griffe
import typer.main
import yaml
from pydantic import TypeAdapter

import laststep_operator
from laststep_cli.main import app
from laststep_common import process_tree
from laststep_common.protocol import messages
from laststep_operator.api import commands
from laststep_operator.api.codegen import crd
from laststep_operator.metrics import page, table
from laststep_sidecar.storage import manifest, origin, shards
from laststep_sidecar.storage.tiers import interface, wire
from laststep_store.schema import keys, records

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "laststep"
PIN = Path(__file__).with_name("surface.txt")
LIBRARY = [
    "laststep",
    *(f"laststep.{each}" for each in ("batching", "torch", "jax", "lightning", "transformers")),
    "laststep.dcp",
    "laststep.torchtitan",
]

_MADE_BY_US = ".Job", ".Attachment", ".MicroBatch"
_Kind = griffe.ParameterKind
_POSITIONAL = _Kind.positional_only, _Kind.positional_or_keyword
_BOUNDS = "minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "maxProperties"


def current():
    """Returns the facts that hold for the source as it is now."""
    parts = [library(), command(), resource(), chart(), metrics(), labels(), formats()]
    return {fact for part in parts for fact in part}


def pinned():
    """Returns the facts that earlier releases have promised."""
    return set(PIN.read_text().splitlines())


def library(source=ROOT / "sdk", modules=LIBRARY):
    """Yields the facts of the Python API, read from source so that no framework is imported."""
    loader = griffe.GriffeLoader(search_paths=[source], allow_inspection=False)
    loader.load(modules[0])
    for path in modules:
        module = loader.modules_collection[path]
        for name in module.exports:
            yield from _python(f"{path}.{name}", module[name])


def _python(path, thing):
    yield f"library {path}"
    if thing.is_function:
        yield from _signature(path, thing.parameters)
    elif thing.is_class:
        # griffe does not see `self.a, self.b = ...`.
        for node in ast.walk(ast.parse(thing.source)):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()) if name[0] != "_":
                    yield f"library {path}.{name}"
        for name, member in thing.all_members.items():
            if name == "__init__" and not path.endswith(_MADE_BY_US):
                yield from _signature(path, member.parameters)
            elif not name.startswith("_"):
                yield from _python(f"{path}.{name}", member)


def _signature(path, parameters):
    given = [each for each in parameters if each.name not in ("self", "cls")]
    yield f"library {path} requires {[each.name for each in given if each.required]}"
    for index, each in enumerate(given):
        if each.kind in (_Kind.var_positional, _Kind.var_keyword):
            yield f"library {path} takes any {each.kind.value}"
            continue
        if each.kind in _POSITIONAL:
            yield f"library {path} takes {each.name} at {index}"
        if each.kind != _Kind.positional_only:
            yield f"library {path} takes {each.name} by name"
        if not each.required:
            yield f"library {path} defaults {each.name} to {each.default}"


def command(node=None, path="command laststep"):
    """Yields the facts of the command line's commands, arguments and options."""
    node = node or typer.main.get_command(app)
    arguments = [each for each in node.params if each.param_type_name == "argument"]
    hints = typing.get_type_hints(node.callback) if node.callback else {}

    def names(each):
        if each in arguments:
            return [f"argument {arguments.index(each)}"]
        return each.opts + each.secondary_opts

    yield f"{path} requires {[names(each)[0] for each in node.params if each.required]}"
    for each in node.params:
        choices = hint if isinstance(hint := hints.get(each.name), enum.EnumType) else []
        for name in names(each):
            yield f"{path} {name} takes {'nothing' if getattr(each, 'is_flag', 0) else 'a value'}"
            yield from (f"{path} {name} may be {choice.value}" for choice in choices)
            if each.multiple or each.nargs == -1:
                yield f"{path} {name} may be repeated"
            if each.default:
                yield f"{path} {name} defaults to {each.default}"
    for name, child in getattr(node, "commands", {}).items():
        yield from command(child, f"{path} {name}")


def described(path, schema):
    """Yields the facts of a JSON Schema. Its definitions are listed once, under their names."""
    for name, definition in (schema.get("$defs", {}) | schema.get("definitions", {})).items():
        yield from described(f"{path.split()[0]} {name}", definition)
    if reference := schema.get("$ref"):
        yield f"{path} may be of type {reference.rpartition('/')[2]}"
    for choice in schema.get("anyOf", []) + schema.get("allOf", []):
        yield from described(path, choice)
    if "type" in schema:
        yield f"{path} may be of type {schema['type']}"
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{path} may be {json.dumps(value)}"
    for key in ("pattern", *_BOUNDS):
        if key in schema:
            yield f"{path} has the {key} {schema[key]}"
    if isinstance(schema.get("default"), str | int | float):
        yield f"{path} defaults to {json.dumps(schema['default'])}"
    if "properties" in schema and "type" in schema:
        yield f"{path} requires {sorted(schema.get('required', []))}"
    for name, field in schema.get("properties", {}).items():
        yield from list(described(f"{path}.{name}", field)) or [f"{path}.{name}"]
    for key, mark in {"items": "[]", "additionalProperties": ".*"}.items():
        if isinstance(schema.get(key), dict):
            yield from described(path + mark, schema[key])
    for index, item in enumerate(schema.get("prefixItems", [])):
        yield from described(f"{path}[{index}]", item)


def restrictions(path, schema):
    """Yields each field's kinds of validation, so that a new kind on an old field breaks a fact."""
    kinds = [key for key in ("enum", "pattern", *_BOUNDS) if key in schema]
    rules = len(schema.get("x-kubernetes-validations", []))
    yield f"{path} is restricted by {kinds} and {rules} rules"
    for group in "definitions", "$defs", "properties":
        for name, field in schema.get(group, {}).items():
            yield from restrictions(f"{path}.{name}", field)
    for key, mark in {"items": "[]", "additionalProperties": ".*"}.items():
        if isinstance(schema.get(key), dict):
            yield from restrictions(path + mark, schema[key])


def resource():
    """Yields the facts of the TrainingJob CRD."""
    yield f"resource {crd.NAME}"
    yield from described("resource TrainingJob", schema := crd.root_schema())
    yield from restrictions("resource TrainingJob.spec", schema["properties"]["spec"])


def chart():
    """Yields the facts of the chart's values. None is required, as Helm fills in defaults."""
    schema = json.loads((CHART / "values.schema.json").read_text())
    yield from (fact for fact in described("chart values", schema) if " requires " not in fact)
    yield from restrictions("chart values", schema)
    yield from _defaults("chart values", yaml.safe_load((CHART / "values.yaml").read_text()))


def _defaults(path, value):
    if isinstance(value, dict):
        for name in value.keys() - {"tag", "resources"}:
            yield from _defaults(f"{path}.{name}", value[name])
    else:
        yield f"{path} defaults to {json.dumps(value)}"


def metrics():
    """Yields the facts of the Prometheus metrics."""
    for group, common in (table.OF_JOBS, page.JOB_LABELS), (table.OF_THE_OPERATOR, ()):
        for metric in group:
            yield f"metric {metric.name} is a {metric.kind} by {sorted([*common, *metric.labels])}"
            yield from (f"metric {metric.name} has the bucket {each}" for each in metric.buckets)


def labels():
    """Yields the labels and annotations that users may rely on."""
    yield from (f"label {commands.annotation_of(verb)}" for verb in commands.VERBS)
    for found in pkgutil.walk_packages(laststep_operator.__path__, "laststep_operator."):
        if found.name.split(".")[1] in ("api", "controller", "kube"):
            for name, value in vars(importlib.import_module(found.name)).items():
                if name.endswith(("_LABEL", "_ANNOTATION")) and value.startswith("laststep.dev/"):
                    yield f"label {value}"


def formats():
    """Yields the facts of what releases exchange: socket messages, records and checkpoint files."""
    yield f"format of messages: version {messages.VERSION}"
    yield f"format of names: the process {process_tree.RELAY_NAME.decode()}"
    for module in messages, records, manifest:
        for name, value in vars(module).items():
            own = isinstance(value, type) and value.__module__.startswith(module.__name__)
            if own and (dataclasses.is_dataclass(value) or issubclass(value, manifest.Document)):
                yield from described(f"format {name}", TypeAdapter(value).json_schema())
    for value in origin.Origin, origin.Ancestor, shards.Shard, shards.ShardKey, interface.Sender:
        yield from described(f"format {value.__name__}", TypeAdapter(value).json_schema())
    for value in wire.Request, wire.Reply:
        yield from described(f"format Peer{value.__name__}", value.model_json_schema())
    for kind, module in {"key": keys, "file": manifest}.items():
        names = (value for name, value in vars(module).items() if name.isupper())
        yield from (
            f"format of names: the {kind} {name}" for name in names if isinstance(name, str)
        )
    yield f"format of names: the folder {manifest.FOLDER_NAME.pattern}"
