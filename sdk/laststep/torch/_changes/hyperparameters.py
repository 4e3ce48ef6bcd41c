"""Makes an edit of an optimizer's or a scheduler's settings take effect after a resume.

Loading a checkpoint brings its settings back. So each checkpoint also records what the script had
built, and a resume compares that with what the script builds now.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from laststep._resume_check import findings
from laststep.errors import UsageError
from laststep.torch._changes.digests import digest
from laststep.torch._changes.edits import summarize
from laststep.torch._changes.schedules import Schedule

_NOT_SETTINGS = frozenset({"params", "param_names"})
_RATES = frozenset({"lr", "initial_lr", "max_lr", "min_lr", "swa_lr"})
_CYCLED = frozenset({"momentum", "betas", "base_momentum", "max_momentum"})
_NEED_OTHER_STATE = frozenset({"amsgrad", "centered"})


class Hyperparameters:
    """Detects and applies the user's edits to one optimizer's settings and its schedulers.

    It records their initial settings, so create it before any checkpoint is loaded. Store
    `describe()` in each checkpoint, and pass that to `apply_edits` at the end of a load.
    """

    def __init__(self, name: str, optimizer: Any, schedulers: Iterable[Any] = ()) -> None:
        self._name, self._optimizer = name, optimizer
        self._groups = [_settings(group) for group in optimizer.param_groups]
        self._defaults = _settings(getattr(optimizer, "defaults", {}))
        schedules = [Schedule(each) for each in schedulers]
        inner = {id(part) for each in schedules for path, part in each.parts.items() if path}
        self._schedules = [each for each in schedules if id(each.scheduler) not in inner]

    def describe(self) -> dict[str, Any]:
        """Returns the record that a checkpoint stores so that a resume can detect edits.

        It has the initial settings of the optimizer and its schedulers as short texts, and the
        number of steps that each scheduler has made.
        """
        return {
            "groups": [_digests(group) for group in self._groups],
            "defaults": _digests(self._defaults),
            "schedules": [each.settings for each in self._schedules],
            "positions": [float(each.position()) for each in self._schedules],
        }

    def apply_edits(self, stored: Mapping[str, Any] | None) -> None:
        """Overrides the settings from a checkpoint with those that the user has edited since.

        `stored` is the checkpoint's result of `describe`, or `None` if it has none. After an edit
        of the schedule or the base learning rate, the schedulers are run again up to the saved
        step. One that follows a metric only gets its edited attributes. Raises `UsageError` for an
        edit that cannot be applied in the middle of a run.
        """
        if stored is None:
            self._note_kept_settings()
            return
        # Zipped loosely: the script may have gained or lost a scheduler.
        built = list(zip(stored["groups"], self._groups, strict=False))
        edits = [dict(_edited(old, _digests(new))) for old, new in built]
        schedules = zip(stored["schedules"], self._schedules, strict=False)
        schedule_edits = [dict(_edited(old, new.settings)) for old, new in schedules]
        notes = [
            f"{key} of group {n} {how}"
            for n, each in enumerate(edits)
            for key, how in each.items()
            if key != "initial_lr"
        ]
        notes += [
            f"the scheduler's {key} {how}"
            for each in schedule_edits
            for key, how in each.items()
            if not key.rpartition(".")[2].startswith(("_", "base_lrs"))
        ]
        added = self._edits_of_added_groups(stored["defaults"], len(built))
        notes += [f"{key} of group {n} {how}" for n, key, how in added]
        if not (any(edits) or any(schedule_edits) or added):
            return
        edited = summarize(notes or ["the schedule"])
        rates = self._rates()
        replayed: frozenset[str] = frozenset()
        positions = list(zip(self._schedules, stored["positions"], strict=False))
        scheduled = _RATES | (_CYCLED if "max_momentum" in self._groups[0] else frozenset())
        if any(schedule_edits) or any(scheduled & each.keys() for each in edits):
            if positions and all(each.can_replay(position) for each, position in positions):
                self._replay(positions, replayed := scheduled, edited)
            else:
                for schedule, old in zip(self._schedules, stored["schedules"], strict=False):
                    self._edit_attributes(schedule, old)
        for number, (old, new) in enumerate(built):
            for key in edits[number].keys() - replayed:
                self._edit(self._optimizer.param_groups[number], key, old[key], new[key])
        for number, key, _ in self._edits_of_added_groups(stored["defaults"], len(built)):
            _set(self._optimizer.param_groups[number], key, self._defaults[key])
        if (now := self._rates()) != rates:
            edited += f". The learning rate goes on at {now}, not at {rates}"
        findings.note_edit(self._name, f"the script changed {edited}")

    def _rates(self) -> str:
        """Returns the groups' distinct learning rates as a text for a message."""
        rates = [
            float(group["lr"])
            for group in self._optimizer.param_groups
            if group.get("lr") is not None
        ]
        return ", ".join(dict.fromkeys(f"{rate:.6g}" for rate in rates))

    def _edit(self, group: dict[str, Any], key: str, old: str, new: Any) -> None:
        """Applies the user's edit of the setting `key` to one of the optimizer's parameter groups.

        `old` is the former initial value as text. If training has changed the setting since, a
        learning rate is scaled by `new / old`, and any other setting raises `UsageError`.
        """
        change = f"{key} from {old} to {digest(new)}"
        if key in _NEED_OTHER_STATE:
            raise self._refusal(change, "the checkpoint lacks the state that this needs")
        if digest(group.get(key)) in (old, digest(new)):
            _set(group, key, new)
        elif key == "lr" and old not in ("None", "0.0", "0"):
            # The loop, or a scheduler that follows a metric, has moved the rate: keep that factor.
            _set(group, key, float(group[key]) * float(new) / float(old))
        else:
            raise self._refusal(change, f"the run has moved it to {digest(group.get(key))} since")
        if key in ("fused", "capturable") and new:
            for parameter in group["params"]:
                state = self._optimizer.state.get(parameter, {})
                if "step" in state:  # these implementations count on the parameter's device
                    state["step"] = state["step"].to(parameter.device)

    def _edits_of_added_groups(
        self, old_defaults: Mapping[str, str], first: int
    ) -> list[tuple[int, str, str]]:
        """Returns the edits of the optimizer's defaults that apply to groups added in training.

        Each is a group's index, from `first` on, a setting, and "from X to Y". A default applies
        only where the group still has its value from `old_defaults`.
        """
        return [
            (number, key, how)
            for number, group in enumerate(self._optimizer.param_groups[first:], first)
            for key, how in _edited(old_defaults, _digests(self._defaults))
            if digest(group.get(key)) == old_defaults[key]
        ]

    def _edit_attributes(self, schedule: Schedule, old: Mapping[str, str]) -> None:
        """Sets a scheduler's edited attributes, such as `patience`, directly on the scheduler.

        This is for one that cannot be run again from step 0, such as `ReduceLROnPlateau`. `old` has
        its initial settings as the checkpoint recorded them.
        """
        if old["class"] != schedule.settings["class"]:
            change = f"the scheduler from {old['class']} to {schedule.settings['class']}"
            raise self._refusal(change, "its rate does not follow from the count of steps")
        for path, owner, key, new in schedule.built_values():
            if old.get(path) in (None, digest(new)):
                continue
            if digest(now := vars(owner).get(key)) in (old[path], digest(new)):
                vars(owner)[key] = new
            elif not key.startswith("_"):
                change = f"the scheduler's {path} from {old[path]} to {digest(new)}"
                raise self._refusal(change, f"the run has moved it to {digest(now)} since")

    def _replay(
        self, positions: list[tuple[Schedule, float]], keys: frozenset[str], edited: str
    ) -> None:
        """Recomputes the learning rates after an edit, by running the schedulers again from step 0.

        `positions` pairs each scheduler with its saved step count. `keys` names the group settings
        that schedulers control, and `edited` describes the edit for error messages.
        """
        groups = self._optimizer.param_groups
        if len(groups) != len(self._groups):
            raise self._refusal(edited, "the run has added a parameter group to that schedule")
        if len({position for _, position in positions}) > 1:
            raise self._refusal(edited, "the order in which its schedulers stepped is not known")
        last = [vars(each.scheduler).get("_last_lr") for each, _ in positions]
        if all(last) and digest([group["lr"] for group in groups]) not in map(digest, last):
            raise self._refusal(edited, "the loop has set a rate of its own over the scheduler's")
        for group, built in zip(groups, self._groups, strict=True):
            for key in keys & built.keys():
                _set(group, key, built[key])
        for schedule, _ in positions:
            schedule.rewind()
        end = positions[0][1]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of steps without an optimizer step
                for _ in range(int(end - positions[0][0].position())):
                    for schedule, _ in positions:
                        schedule.scheduler.step()
        except (ValueError, ArithmeticError, LookupError) as error:
            raise self._refusal(edited, f"it fails before step {end:g}: {error}") from error

    def _note_kept_settings(self) -> None:
        """Warns of optimizer settings that differ between the checkpoint and the script.

        It is for a checkpoint with no record of the initial settings. An edit cannot then be told
        from a change made in training, so the checkpoint's values are kept.
        """
        ignored = {"lr", *_CYCLED} if self._schedules else set()
        notes = [
            f"{key} {how}"
            for group, built in zip(self._optimizer.param_groups, self._groups, strict=False)
            for key, how in _edited(_digests(_settings(group)), _digests(built))
            if key not in ignored
        ]
        if notes:
            findings.note_edit(
                self._name,
                f"the script may have changed {summarize(notes)}. The checkpoint's values are "
                "kept, since it does not record whether the run itself set them",
            )

    def _refusal(self, change: str, reason: str) -> UsageError:
        """Returns the `UsageError` that says why an edited setting cannot be applied in mid-run."""
        return UsageError(
            f"{self._name}: the script changed {change}, which has no clear meaning in the middle "
            f"of the run, because {reason}. Undo the edit and set the value after laststep.join(), "
            "or start a new run under another checkpoint.path."
        )


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a parameter group's settings, without its parameters."""
    return {
        key: value.detach().clone() if isinstance(value, torch.Tensor) else value
        for key, value in group.items()
        if key not in _NOT_SETTINGS
    }


def _digests(settings: Mapping[str, Any]) -> dict[str, str]:
    return {str(key): digest(value) for key, value in settings.items()}


def _edited(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yields the name of each setting that differs in `old` and `new`, with "from X to Y"."""
    for key, value in new.items():
        if old.get(key, value) != value:
            yield key, f"from {old[key]} to {value}"


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    """Sets a parameter group's setting, in place if that setting is a tensor."""
    if isinstance(old := group.get(key), torch.Tensor):
        old.copy_(torch.as_tensor(value, dtype=old.dtype))  # the script or a CUDA graph may hold it
    else:
        group[key] = value
