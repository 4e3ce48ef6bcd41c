"""Names the annotations by which a user asks a job to do something once, such as to save.

The operator carries out each new value once, and then records it in `status.commandsDone`. Commands
are annotations, and not fields of the spec, so that applying the manifest again neither repeats nor
undoes them.
"""

from collections.abc import Mapping

from laststep_common.protocol.messages import MAX_TEXT_LENGTH

VERBS = "save", "stop", "restart", "retry", "preempt", "force"
SAVE, STOP, RESTART, RETRY, PREEMPT, FORCE = VERBS


def annotation_of(verb: str) -> str:
    """Returns the key of the annotation for a command, such as `laststep.dev/save`."""
    return f"laststep.dev/{verb}"


def commands_in(annotations: Mapping[str, str]) -> dict[str, str]:
    """Returns the value of each command annotation that a job has, by the command's verb."""
    given = {verb: annotations.get(annotation_of(verb)) for verb in VERBS}
    return {verb: value[:MAX_TEXT_LENGTH] for verb, value in given.items() if value}
