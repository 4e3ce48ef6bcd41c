"""Parses YAML and JSON as kubectl does, which differs from PyYAML in many details.

The result is PyYAML's nodes rather than values, because nodes keep their line numbers.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import yaml
from yaml._yaml import CParser
from yaml.composer import Composer
from yaml.resolver import BaseResolver

_MAX_VALUES = 200_000
_MAX_DEPTH = 100
_TAG = "tag:yaml.org,2002:"
_PLAIN = "plain"
"""The tag of an unquoted scalar, whose type `_scalar` decides by the rules of kubectl."""
_NOWHERE = yaml.Mark("", 0, 0, 0, None, 0)
_SEPARATOR = re.compile(r"^---[ \t]*(?:#.*|\r)?$", re.MULTILINE)
_JSON_START = re.compile(r"\s*(?=\{)")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')

_WORDS: dict[str, bool | None] = {
    spelling: value
    for value, words in [(True, "y yes true on"), (False, "n no false off"), (None, "~ null")]
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|[1-9][0-9]{0,18})")
_OCTAL = re.compile(r"[-+]?0[0-7]*")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_TYPES: dict[str, type | tuple[type, ...]] = {
    "int": int,
    "float": (int, float),
    "bool": bool,
    "null": type(None),
}


class DocumentError(Exception):
    """A syntax error in a YAML or JSON text, at a line that is counted from 1."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line, self.cause = line, cause


class _Composer(Composer, CParser, BaseResolver):
    """Builds the nodes of one YAML document, with line numbers counted over the whole file.

    The parser is libyaml, which accepts tabs where kubectl's does. libyaml's own composer is not
    used, since deep nesting would overflow the C stack.
    """

    def __init__(self, text: str, lines_above: int) -> None:
        CParser.__init__(self, text)
        Composer.__init__(self)
        BaseResolver.__init__(self)
        self._lines_above = lines_above

    def resolve(self, kind: type, value: str, implicit: Any) -> Any:
        """Returns a YAML node's type tag, which is a placeholder for an unquoted scalar.

        `_scalar` decides the type of such a scalar later, by kubectl's rules instead of PyYAML's.
        """
        if kind is yaml.ScalarNode and implicit[0]:
            return _PLAIN
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Builds the next node, and shifts its line number by the lines above the document."""
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            return super().compose_node(parent, index)
        self.anchors.pop(getattr(event, "anchor", ""), None)  # An anchor may be set again.
        node = super().compose_node(parent, index)
        line = node.start_mark.line + self._lines_above
        node.start_mark = yaml.Mark("", 0, line, 0, None, 0)
        return node


def documents(text: str) -> Iterator[yaml.Node]:
    """Yields the root node of each non-empty document in the text, or raises `DocumentError`."""
    lines_above = 0
    for part in _parts(text):
        try:
            # Go ends the last line, which a block scalar there then includes.
            node = _Composer(part.removesuffix("\n") + "\n", lines_above).get_single_node()
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line if error.problem_mark else 0
            cause = ", ".join(filter(None, [error.context, error.problem]))
            raise DocumentError(lines_above + line + 1, cause) from None
        except yaml.reader.ReaderError as error:
            line = part.encode()[: error.position].count(b"\n")
            raise DocumentError(lines_above + line + 1, str(error.reason)) from None
        if node and not (node.tag == _PLAIN and _WORDS.get(node.value, False) is None):
            _check(node)
            yield node
        lines_above += part.count("\n")


def _parts(text: str) -> Iterator[str]:
    """Yields the text of each document. JSON objects may follow each other with no separator."""
    position, objects, decoder = 0, 0, json.JSONDecoder(parse_int=str)
    while start := _JSON_START.match(text, position):
        try:
            _, end = decoder.raw_decode(text, start.end())
        except json.JSONDecodeError:
            break
        yield "\n" * start[0].count("\n") + _JSON_STRING.sub(_escaped, text[start.end() : end])
        position, objects = end, objects + 1
    if rest := text[position:].lstrip():
        if objects > 1:
            raise DocumentError(
                text.count("\n", 0, -len(rest)) + 1, "only JSON can follow JSON objects"
            )
        # Files that were joined may each have kept a BOM.
        yield from (re.sub("^\n\ufeff", "\n", part) for part in _SEPARATOR.split(text[position:]))


def _escaped(string: re.Match[str]) -> str:
    """Rewrites a JSON string so that YAML reads it alike.

    The two differ on control characters, and on a character that is escaped as a surrogate pair.
    """
    ascii_only: str = json.loads(string[0]).encode("unicode_escape").decode()
    return '"' + ascii_only.replace('"', '\\"') + '"'


def _check(document: yaml.Node) -> None:
    """Raises `DocumentError` for a repeated key, or for YAML aliases that expand too far."""
    pending, count = [(document, 0)], 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise error_at(document, "has too many values or levels, counting those of its aliases")
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise error_at(key, "a key must be plain text; is this an unrendered template?")
                if key.value in seen and key.value != "<<":
                    raise error_at(key, f"the key {key.value!r} is given twice")
                seen.add(key.value)
                pending.append((value, depth + 1))


def entries(node: yaml.Node) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """Returns the key node and the value node of each entry in a mapping, by the key's text.

    As in kubectl, a `<<` merge also replaces the keys above it. Any other node has no entries.
    """
    found: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else []:
        if (key.tag, key.value) == (_PLAIN, "<<"):
            for source in value.value[::-1] if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(source, yaml.MappingNode):
                    raise error_at(key, "only a mapping can be merged")
                found |= entries(source)
        elif (name := value_of(key)) is None:
            raise error_at(key, "a key cannot be null")
        else:
            found[name if isinstance(name, str) else json.dumps(name)] = key, value
    return found


def value_of(node: yaml.Node) -> Any:
    """Converts a node to dictionaries, lists and scalars, refusing what JSON cannot hold."""
    kind = node.tag.removeprefix(_TAG)
    match node, kind:
        case yaml.MappingNode(), "map":
            return {name: value_of(value) for name, (_, value) in entries(node).items()}
        case yaml.SequenceNode(), "seq":
            return [value_of(item) for item in node.value]
        case yaml.ScalarNode(), "str" | "timestamp":
            return node.value
        case yaml.ScalarNode(), _ if kind == _PLAIN or kind in _TYPES:
            value = _scalar(node)
            if not isinstance(value, _TYPES.get(kind, object)):
                raise error_at(node, f"this is not a valid {kind}")
            return value
    raise error_at(node, f"a manifest cannot hold the tag {node.tag}")


def _scalar(node: yaml.Node) -> object:
    """Returns the boolean, null, number or string that kubectl reads in an unquoted scalar."""
    text: str = node.value
    if text in _WORDS:
        return _WORDS[text]
    if _NOT_FINITE.fullmatch(text):
        raise error_at(node, "Kubernetes cannot hold this number")
    digits = text if text[0] in "._" else text.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        return int(number) if number.is_integer() else number
    return text


def is_text(word: str) -> bool:
    """Returns whether kubectl reads the word as a string even without quotes."""
    try:
        return isinstance(_scalar(yaml.ScalarNode(_PLAIN, word, _NOWHERE)), str)
    except DocumentError:
        return False


def line_of(node: yaml.Node) -> int:
    """Returns the number of the line on which a node starts, counted from 1."""
    return int(node.start_mark.line) + 1


def error_at(node: yaml.Node, cause: str) -> DocumentError:
    """Returns an error that points at the line on which a node starts."""
    return DocumentError(line_of(node), cause)
