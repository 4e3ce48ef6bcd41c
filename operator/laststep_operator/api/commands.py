"""The annotations by which a person tells a job to do something once.

Each new value is carried out once, and then stands in `status.commandsDone`. Annotations, and not
fields of the spec, so that applying the manifest again neither repeats nor undoes them.
"""

from collections.abc import Mapping

from laststep_common.protocol.messages import MAX_TEXT_LENGTH

VERBS = "save", "stop", "restart", "retry", "preempt", "force"
SAVE, STOP, RESTART, RETRY, PREEMPT, FORCE = VERBS


def annotation_of(verb: str) -> str:
    return f"laststep.dev/{verb}"


def commands_in(annotations: Mapping[str, str]) -> dict[str, str]:
    given = {verb: annotations.get(annotation_of(verb)) for verb in VERBS}
    return {verb: value[:MAX_TEXT_LENGTH] for verb, value in given.items() if value}
