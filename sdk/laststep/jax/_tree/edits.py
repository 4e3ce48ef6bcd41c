"""Decides what a resume does with a hyperparameter that the user has edited in the script.

For each scalar or short vector in the pytree, a save records two values: the initial one, from
`join`, and the present one. If the script now gives another initial value, that is an edit. If the
two recorded values differ, the training steps change that leaf.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import jax
import numpy as np

from laststep.jax._tree import leaves as _leaves

MAX_VECTOR = 1024
"""The size up to which an array with a hyperparameter's name is compared."""

_HYPERPARAMETER = re.compile(
    r"(^|/)hyperparams/|(^|[/_])(lr|learning_rate|(weight_)?decay|wd|momentum"
    r"|eps|epsilon|betas?\d?|gamma|temperature|dropout|warmup|clip|coef|rate|steps)(_[^/]*)?$"
)
_WEIGHTS = re.compile(r"(^|/)(params|weights|model|batch_stats|inner_state|mu|nu|trace|ema)/")
_IDENTIFIER = re.compile(r"(^|[/_])(id|uuid|pid|name|host|hostname|seed|key|rng|started|at)$")
_MAX_HANDWRITTEN_DIGITS = 5
_MIN_GENERATED_DIGITS = 9


@dataclass(frozen=True)
class Decision:
    """What a resume does with a leaf whose initial value in the script has changed."""

    action: Literal["use_built", "use_saved", "refuse", "identifier"]
    """Whether to use the value that the script now builds, or the saved one, or to refuse.

    An `identifier`, such as a run's id, may differ at each start, and gets its saved value.
    """
    message: str = ""
    """What to report to the user, if anything."""


def small_values(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values of the leaves that may be hyperparameters, as JSON can store them."""
    values = {}
    for name, leaf in leaves.items():
        if isinstance(leaf, bytes) or _leaves.is_key(leaf) or _is_weight(name):
            continue
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            values[name] = leaf
        elif _is_small(name, leaf):
            array = np.array(jax.device_get(leaf))
            if array.dtype.kind in "biu":
                values[name] = array.tolist()
            elif jax.numpy.issubdtype(array.dtype, np.floating):
                # By way of text, so that float32's 0.1 is recorded as 0.1.
                numbers = [float(str(number)) for number in array.flat]
                values[name] = numbers if array.ndim else numbers[0]
    return values


def _is_small(name: str, array: Any) -> bool:
    """Returns whether an array may be a hyperparameter, and this process holds all of it.

    It may be one if it is a scalar, or is short and has a hyperparameter's name.
    """
    is_vector = array.size <= MAX_VECTOR and _HYPERPARAMETER.search(name) is not None
    is_here = _leaves.is_local(array) or array.is_fully_replicated
    return bool(is_here and (array.ndim == 0 or is_vector))


def _is_weight(name: str) -> bool:
    return _WEIGHTS.search(name.rpartition("hyperparams/")[2]) is not None


def same(one: Any, other: Any) -> bool:
    """Returns whether two hyperparameter values are equal.

    They also count as equal if `other` is `one` rounded to float32, as `jit` rounds it.
    """
    if isinstance(one, float) and isinstance(other, float):
        with np.errstate(over="ignore"):
            rounded = float(str(np.float32(one)))
        return other in (one, rounded) or (math.isnan(one) and math.isnan(other))
    return bool(one == other) or repr(one) == repr(other)


def decide(
    name: str, *, before: Any, saved: Any, now: Any, is_array: bool, scheduled: bool
) -> Decision | None:
    """Decides whether a resume gives a leaf its saved value or the script's new initial value.

    `before` and `now` are the leaf's initial values in the saved run and in this one, and `saved`
    is its value in the checkpoint. `scheduled` says that an Optax schedule computes it in each
    step.

    If training had not changed the leaf, an edit takes effect, unless the value looks like an id or
    a random draw. If training had changed it, an edit of a hyperparameter is refused. Returns
    `None` if the leaf gets its saved value with nothing to report.
    """
    if same(before, now) and same(now, before):
        return None
    change = f"the script built it as {before!r}, and now as {now!r}"
    if scheduled:
        return Decision("use_saved", f"{change}. The new schedule applies from the saved step")
    by_name = _HYPERPARAMETER.search(name) is not None
    handwritten = (
        _looks_handwritten(before) and _looks_handwritten(now) and not _IDENTIFIER.search(name)
    )
    if same(before, saved):
        if by_name or handwritten:
            return Decision("use_built", f"{change}. The new value applies")
        if _is_generated(now) or (_IDENTIFIER.search(name) and not name.endswith("seed")):
            return Decision("identifier")
        advice = "The saved value applies. If that is an edit, set it in state.value after join()"
        return Decision("identifier", f"{change}. {advice}")
    # What the steps change is a counter if it is an integer, and may be a weight if it is an array.
    if (by_name or (handwritten and not is_array)) and not isinstance(saved, int):
        return Decision("refuse", f"{change}, but the steps had changed it to {saved!r}")
    return None


def decide_without_record(name: str, *, saved: Any, now: Any, scheduled: bool) -> Decision | None:
    """Returns a warning if a hyperparameter in the script differs from an old checkpoint's.

    `now` is the script's value, and `saved` is the checkpoint's. A checkpoint of laststep 0.1.0
    does not record initial values, so it cannot show whether the user or the training changed the
    value. The saved value applies.
    """
    if scheduled or isinstance(saved, int) or same(now, saved) or not _HYPERPARAMETER.search(name):
        return None
    return Decision(
        "use_saved",
        f"the script builds it as {now!r}, and the checkpoint has {saved!r}, which applies. The "
        f"checkpoint is too old to show whether that is an edit: if so, set it after join()",
    )


def is_scheduled(name: str, leaves: Mapping[str, Any]) -> bool:
    """Returns whether `optax.inject_hyperparams` keeps the state of a schedule for this leaf."""
    parent, found, own = name.rpartition("hyperparams/")
    state = f"{parent}hyperparams_states/{own}/"
    return bool(found) and any(f"{other}/".startswith(state) for other in leaves)


def _is_generated(value: Any) -> bool:
    """Returns whether `value` looks like a timestamp or a random id, judging by its many digits."""
    if isinstance(value, str):
        return re.search(r"[0-9a-f]{12}|\d\d[-:]?\d\d[-:]?\d\d[-_T ]\d\d", value) is not None
    return len(re.sub(r"e.*|\D", "", repr(value)).strip("0")) >= _MIN_GENERATED_DIGITS


def _looks_handwritten(value: Any) -> bool:
    """Returns whether a person may have typed `value`, unlike a time, an id or a random number."""
    if isinstance(value, str):
        return sum(character.isdigit() for character in value) < 3
    if isinstance(value, list) or not abs(value) < math.inf:
        return True
    digits = re.sub(r"e.*|\D", "", repr(value)).strip("0")
    fraction = Fraction(value).limit_denominator(12)
    is_simple = abs(value) < 100 and abs(fraction - Fraction(value)) < 1e-7
    is_power_of_two = isinstance(value, int) and value.bit_count() == 1
    return len(digits) <= _MAX_HANDWRITTEN_DIGITS or is_simple or is_power_of_two
