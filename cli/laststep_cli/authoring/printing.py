"""Writes YAML that is easy to edit, and that kubectl reads back with the same values."""

from collections.abc import Sequence

import yaml

from laststep_cli import documents
from laststep_cli.authoring.draft import Json
from laststep_cli.terminal import plain


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that indents lists, uses no aliases, and quotes what kubectl would misread."""

    def ignore_aliases(self, data: object) -> bool:
        """Makes repeated values be written out in full, with no anchors."""
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        """Indents the items of a list below their key."""
        super().increase_indent(flow, indentless=False)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Represents a string, quoting words such as `3e-4` and `y` that PyYAML leaves bare."""
        style = None if documents.is_text(text) else '"'
        if "\n" in text:
            style = "|"
        if any(char in text for char in "\x85\u2028\u2029"):  # Line breaks, to some parsers.
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def document(body: Json, comments: Sequence[str]) -> str:
    """Returns an object as one YAML document, with the comments above it."""
    head = "".join(f"# {plain(comment)}\n" for comment in comments)
    return head + yaml.dump(body, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
