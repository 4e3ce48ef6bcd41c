"""Draws the manual's state diagrams from the transition tables that the product runs.

Run `python -m tests.docs.diagrams` after a change to one of the tables.
"""

import re
from collections import defaultdict

from laststep_store.schema import attempt_lifecycle, handover
from tests.docs.manual import ROOT

_MACHINES = {
    "docs/concepts/attempts.md": (attempt_lifecycle.TRANSITIONS, attempt_lifecycle.Phase.PENDING),
    "docs/concepts/handover.md": (handover.TRANSITIONS, handover.State.IDLE),
}
_DIAGRAM = re.compile(r"(?<=`python -m tests.docs.diagrams` -->\n).*?(?=<!-- end -->)", re.DOTALL)


def generated():
    """Returns the text that each page with a state diagram should have, by the page's path."""
    pages = {}
    for name, (transitions, initial) in _MACHINES.items():
        before, after = _DIAGRAM.split((ROOT / name).read_text())
        pages[ROOT / name] = f"{before}\n```mermaid\n{mermaid(transitions, initial)}```\n\n{after}"
    return pages


def mermaid(transitions, initial):
    """Returns a Mermaid state diagram, with one arrow for all transitions between two states."""
    arrows = defaultdict(list)
    for each in transitions:
        arrows[each.source, each.target].append(each.label)
    lines = [f'state "{state.value}" as {state.name}' for state in type(initial)]
    lines.append(f"[*] --> {initial.name}")
    for (source, target), labels in arrows.items():
        text = ",<br/>or ".join(labels)
        lines.append(f"{source.name} --> {target.name}: {text}")
    return "stateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines)


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
