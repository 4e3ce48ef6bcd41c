"""Finds the training script's variables that a resume has not restored, for `laststep drill`.

It compares the values that the ranks recorded in two runs. In each function, `calm` is the run
without preemptions and `other` is the run with them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from laststep_cli.drill.traces import Divergence, Trace, differing
from laststep_common.formats.drill import CARRIED, INDEX
from laststep_operator.plan import formatting

ITEM = "variable "
"""The prefix that marks a script's variable among the values in which two runs differ."""


@dataclass(frozen=True)
class Variable:
    """A variable of the training script whose values a rank has recorded during a drill."""

    name: str
    """The variable's name, with its file and function."""
    is_index: bool
    """Whether the variable is a loop's counter, rather than a value carried between steps."""

    @classmethod
    def of(cls, key: str) -> "Variable":
        """Returns the variable that a rank has recorded under a key of the form `KIND:NAME`."""
        return cls(key.partition(":")[2], key.startswith(INDEX))


def suspects(calm: Trace, other: Trace, divergence: Divergence) -> list[Variable]:
    """Returns the script's variables that may have made a preempted run differ from the calm one.

    Those are the ones with a wrong value just after the last resume before `divergence`, the first
    step that differs. `calm` and `other` are one rank's traces of the two runs.
    """
    resumes = [step for step in sorted(other.joined)[1:] if step <= divergence.step]
    if not resumes:
        return []
    resumed, comparable = resumes[-1], _comparable(calm, other)
    at_join = differing(calm.stepped.get(resumed, {}), other.joined[resumed])
    after_a_step = differing(calm.stepped.get(resumed + 1, {}), other.stepped.get(resumed + 1, {}))
    # A variable that was right at `join` was restored, and differs only because another was not.
    lost = [key for key in after_a_step if key in at_join or key not in other.joined[resumed]]
    # A batch that was fetched ahead is wrong at `join`, and is right again after one step.
    ranked = dict.fromkeys([*lost, *at_join])
    found = [Variable.of(key) for key in ranked if key in comparable]
    # The count of `enumerate` always starts again, and mostly does no harm.
    return sorted(found, key=lambda each: each.is_index)


def never_restored(
    calm: Mapping[int, Trace], other: Mapping[int, Trace], again: Mapping[int, Trace]
) -> Divergence | None:
    """Finds the script's variables whose final values differ between a preempted and a calm run.

    It returns the first step and rank at which one of them differs, or None. `other` holds the
    preempted run's traces, and `again` those of a second calm run. A variable that differs between
    the two calm runs is ignored, because no resume caused that.
    """
    found = []
    for rank, trace in calm.items():
        last = max(trace.stepped, default=0)
        ends = [runs[rank].stepped.get(last, {}) for runs in (calm, other, again)]
        lost = differing(ends[0], ends[1]).keys() - differing(ends[0], ends[2]).keys()
        lost = {key for key in lost & _comparable(trace, other[rank]) if key.startswith(CARRIED)}
        for count in sorted(trace.stepped):
            both = differing(trace.stepped[count], other[rank].stepped.get(count, {}))
            if items := {ITEM + Variable.of(key).name: both[key] for key in both if key in lost}:
                found.append(Divergence(count - 1, rank, items))
                break
    return min(found, key=lambda each: (each.step, each.rank), default=None)


def causes(variables: list[Variable]) -> list[str]:
    """Returns messages that tell the user that a resume loses these variables, and what to do."""
    messages = []
    if names := [each.name for each in variables if not each.is_index]:
        messages.append(
            f"a resume does not restore the variable {formatting.some(names)}: keep its value in "
            "an object that the state holds. If it has no bearing on the result, begin its name "
            "with an underscore"
        )
    if names := [each.name for each in variables if each.is_index]:
        messages.append(
            f"the loop variable {formatting.some(names)} starts again after a resume: count from "
            f"job.step, or from the loader's position"
        )
    return messages


def _comparable(calm: Trace, other: Trace) -> set[str]:
    """Returns the variables that change during training, and agree until the first preemption."""
    preempted = min(sorted(other.joined)[1:], default=0)
    seen: dict[str, set[object]] = {}
    for values in (*calm.joined.values(), *calm.stepped.values()):
        for key, value in values.items():
            if key.startswith((CARRIED, INDEX)):
                seen.setdefault(key, set()).add(value)
    unsteady = {
        key
        for count, values in calm.stepped.items()
        if count <= preempted
        for key in differing(values, other.stepped.get(count, {}))
    }
    return {key for key, values in seen.items() if len(values) > 1} - unsteady
