"""Defines `TreeState`, the base class of `State` and `ManagedState`.

It does all of a save and a load except writing and reading the arrays. A save calls `_begin_index`.
A load calls `_plan_load` inside `_saved_structure`, which may refuse the checkpoint before anything
has changed. It then frees the old arrays, reads the new ones, and calls `_finish_load` and
`_install`.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from laststep._adapters.base import Adapter
from laststep._loop import start
from laststep._resume_check import findings
from laststep.checkpoint import Checkpoint
from laststep.errors import UsageError
from laststep.jax import _generators, _resize
from laststep.jax._compile_cache import CompileCache
from laststep.jax._first_step import FirstStep
from laststep.jax._rank_files import Reader, Writer
from laststep.jax._tree import digests, edits, finite, first_tree, forms
from laststep.jax._tree import leaves as _leaves
from laststep.jax._tree import structure as _structure

log = logging.getLogger("laststep")

_STATIC = "only leaves are saved, so make that field a leaf"


@dataclass
class Load:
    """The plan for loading one checkpoint into the pytree, made before anything is changed."""

    checkpoint: Checkpoint
    reader: Reader
    targets: dict[str, forms.Target]
    """The type and sharding with which each leaf is restored, by the leaf's name."""
    kept: dict[str, Any]
    """The leaves that keep their present value: edited ones, and per-rank constants."""
    in_place: dict[str, Any]
    """The script's own arrays that are overwritten, by the name of the leaf that each receives."""
    unchanged: set[str]
    """The names of the non-array leaves whose saved value is the one that the script has built."""
    decisions: dict[str, edits.Decision]
    """What to do with each leaf that the script now builds differently."""
    resize: _resize.Resize

    def free_arrays(self, keep: Collection[str] = ()) -> None:
        """Frees the device memory of the script's arrays that this load will overwrite.

        The leaves named in `keep` are not freed.
        """
        for name, array in self.in_place.items():
            if name not in keep:
                first_tree.empty(array)


class TreeState(Adapter):
    """Holds a pytree as `value`, and compares it with what the script had built at `join`."""

    def __init__(self, tree: Any, loads_whole: bool = True) -> None:
        self._value = tree
        self._loads_whole = loads_whole
        """Whether a load restores exactly the leaves of the tree that it is given."""
        self._joined = self._must_be_read = self._was_ignored = False
        self._first_step: FirstStep | None = None
        self._compile_cache: CompileCache | None = None
        self._built: dict[str, Any] = {}
        """The values at `join` of the leaves that may be hyperparameters, by name."""
        self._generators = _generators.Generators()
        self._finite = finite.FiniteCheck()
        self._note_first_tree()

    @property
    def value(self) -> Any:
        """Returns the pytree. Read it after `join`, and assign it in every step."""
        self._must_be_read = False
        return self._value

    @value.setter
    def value(self, tree: Any) -> None:
        if not self._first_step:
            self._generators.has_stepped_twice = True
        elif not self._first_step.assigned:
            self._first_step.assigned, self._was_ignored = True, self._must_be_read
            self._first.note_donated(self._first_step.donated())
        self._value = tree

    def on_join(self) -> None:
        """Records the pytree and the random generators before any checkpoint is loaded.

        `laststep.join` calls this method.
        """
        self._joined = True
        self._compile_cache = CompileCache()
        self._note_first_tree()
        self._built = edits.small_values(_leaves.named(self._value))
        self._generators = _generators.Generators()
        self._finite.note_start(self._value)
        self._first_step = FirstStep(self._value)
        start.watch(self.on_loop_start)

    def on_loop_start(self) -> None:
        """Restores the random generators that the script uses between `join` and its loop.

        The job calls this method when the training loop starts.
        """
        self._generators.loop_started()
        if self._compile_cache:
            self._compile_cache.turn_on()
        if self._may_resume:  # nothing was loaded, but the script may have set pretrained weights
            self._finite.note_start(self._value)

    def check_first_step(self) -> None:
        """Raises `UsageError` if the attempt's first step left training state outside `value`.

        It also raises if the script ignored the loaded `value`, or if the step changed the pytree's
        structure in a way that a resume could not repeat.
        """
        first_step, self._first_step, self._may_resume = self._first_step, None, False
        self._generators.first_step_ended()
        if self._was_ignored or self._must_be_read:
            raise UsageError(
                "join() has loaded a checkpoint into state.value, but the script trains on with "
                "what it built before: read state.value again after join()"
            )
        if changed := self._changed_static_fields():
            raise UsageError(f"the step has changed {changed[0]}: {_STATIC}")
        if self._loads_whole and _leaves.named(self._value).keys() != self._first_forms.keys():
            # Raises now what the first resume would.
            outline = _structure.outline(jax.tree.structure(self._value))
            _structure.rebuild(outline, self._first_structure)
        if first_step:
            first_step.check(self._value)
            self._first.note_made_after_join(first_step.new_arrays(self._value))

    def prepare(self) -> None:
        """Compiles the JAX functions with which a save computes checksums and looks for NaN.

        The job calls this ahead of time, so that a save after a notice does not wait for the
        compiler.
        """
        if self._first_step is None:  # the first step may change the leaves' shardings
            for leaf in _leaves.named(self._value).values():
                if isinstance(leaf, jax.Array):
                    digests.start(leaf)
            finite.start(self._value)

    def _note_first_tree(self) -> None:
        """Records the pytree's arrays, types, shardings and structure as the script built them."""
        leaves = _leaves.named(self._value)
        self._first = first_tree.FirstTree(leaves)
        self._first_forms = {name: forms.form_of(leaf) for name, leaf in leaves.items()}
        self._first_structure = jax.tree.structure(self._value)
        self._may_resume = True

    def _changed_static_fields(self) -> list[str]:
        now = jax.tree.structure(self._value)
        classes = _structure.changed_static_fields(self._first_structure, now)
        return sorted({f"a static field of {name}" for name in classes})

    def _begin_index(self, index_name: str) -> Writer:
        """Starts a save, and returns a `Writer` that describes the pytree and random generators.

        The description is this rank's JSON index, to be written as the file `index_name`. The
        caller adds to it where each array's data is stored.
        """
        self._may_resume = False
        writer, leaves = Writer(index_name), _leaves.named(self._value)
        writer.header = {
            "cluster": forms.cluster(),
            "structure": _structure.outline(jax.tree.structure(self._value)),
            "removed": sorted(self._first_forms.keys() - leaves.keys()),
            "unsaved": self._changed_static_fields(),
            "not_finite_at_start": self._finite.allowed,
            **self._generators.header(),
        }
        fates, small = self._first.fates(leaves), edits.small_values(leaves)
        for name, leaf in leaves.items():
            entry = writer.entries[name] = _leaves.describe(leaf)
            entry.update(form=forms.form_of(leaf), first_form=self._first_forms.get(name))
            if "dtype" in entry:
                entry.update(fate=fates[name], digests=digests.start(leaf))
            if name in self._built and name in small:
                entry.update(built=self._built[name], small=small[name])
        return writer

    @contextlib.contextmanager
    def _saved_structure(self, checkpoint: Checkpoint, reader: Reader) -> Iterator[None]:
        """Gives `value` the structure of the checkpoint's pytree, before the leaves are loaded.

        The two differ if training steps had added or removed leaves. An added leaf is 0 until it is
        loaded. If the `with` block raises, the old `value` is put back.
        """
        before, saved = self._value, reader.entries
        leaves = _leaves.named(before)
        added = {name for name, entry in saved.items() if entry.get("first_form") is None}
        first = saved.keys() - added | set(reader.header.get("removed", ()))
        is_unedited = "structure" in reader.header and first == self._first_forms.keys()
        if self._loads_whole and is_unedited and saved.keys() != leaves.keys():
            placed = sorted(n for n in added - leaves.keys() if "placement" in saved[n]["form"])
            if placed and reader.header["cluster"] != forms.cluster():
                raise UsageError(
                    f"the steps have added {placed[0]} to the tree, so it has no sharding for "
                    f"other devices than those of {checkpoint.url}: build the tree with it"
                )
            structure = _structure.rebuild(reader.header["structure"], jax.tree.structure(before))
            self._value = jax.tree.unflatten(structure, [leaves.get(name, 0) for name in saved])
        try:
            yield
        except BaseException:
            self._value = before
            raise

    def _mismatches(self, reader: Reader) -> list[str]:
        """Returns a message for each leaf of the pytree that does not match the checkpoint.

        Such a leaf is missing on one side, or has a shape or dtype that cannot be loaded.
        """
        built_alike = {
            name
            for name, entry in reader.entries.items()
            if "form" in entry
            and forms.same_except_placement(self._first_forms.get(name), entry["first_form"])
        }
        return list(_leaves.differences(reader.entries, _leaves.named(self._value), built_alike))

    def _mismatch_error(self, checkpoint: Checkpoint, reader: Reader) -> UsageError:
        lines = "\n".join(self._mismatches(reader)[: _leaves.MAX_LISTED])
        return UsageError(
            f"the tree does not fit {checkpoint.url}. Build it as the run that saved did, or start "
            f"a new run under another checkpoint.path. These leaves differ:\n{lines}"
        )

    def _plan_load(self, checkpoint: Checkpoint, reader: Reader) -> Load:
        """Decides how each leaf is to be loaded from the checkpoint, without changing anything.

        Raises `UsageError` if a new number of processes, or an edited hyperparameter, makes the
        load impossible.
        """
        saved, resuming = reader.entries, self._may_resume
        leaves = {name: leaf for name, leaf in _leaves.named(self._value).items() if name in saved}
        resize = _resize.plan(checkpoint, reader, leaves, resuming)
        decisions = {
            name: decision
            for name in self._built.keys() & leaves.keys() - resize.constants
            if "built" in saved[name] and (decision := self._decide(name, saved[name], leaves))
        }
        refused = [
            f"{n}: {d.message}" for n, d in sorted(decisions.items()) if d.action == "refuse"
        ]
        if refused and resuming:
            raise UsageError(
                f"an edit has no clear meaning for {checkpoint.url}:\n"
                + "\n".join(refused[: _leaves.MAX_LISTED])
                + "\nBuild it as before. To change it from here on, set it in state.value after "
                "join()"
            )
        edited = {name for name, decision in decisions.items() if decision.action == "use_built"}
        kept = {name: leaves.pop(name) for name in edited | resize.constants}
        in_place = self._first.to_fill(leaves, saved, resuming)
        same_devices = reader.header.get("cluster") == forms.cluster()
        targets = {
            name: forms.target_for(leaf, self._first_forms.get(name), saved[name], same_devices)
            for name, leaf in (leaves | kept).items()
        }
        unshared = {
            name: array
            for name, array in in_place.items()
            if not any(array is leaf for leaf in kept.values())
            and (targets[name].kind == "jax") == isinstance(array, jax.Array)
        }
        unchanged = {
            name
            for name, leaf in leaves.items()
            if "dtype" not in saved[name] and _leaves.describe(leaf).items() <= saved[name].items()
        }
        return Load(checkpoint, reader, targets, kept, unshared, unchanged, decisions, resize)

    def _decide(
        self, name: str, entry: Mapping[str, Any], leaves: Mapping[str, Any]
    ) -> edits.Decision | None:
        return edits.decide(
            name,
            before=entry["built"],
            saved=entry["small"],
            now=self._built[name],
            is_array=self._first_forms[name]["kind"] != "plain",
            scheduled=edits.is_scheduled(name, leaves),
        )

    def _finish_load(self, load: Load, values: dict[str, Any]) -> None:
        """Turns the `values` that were read from the checkpoint into the new pytree's leaves.

        Each gets its type and sharding, and is checked against its saved checksum. An edited leaf
        keeps the script's value instead. The dict `values` is updated in place.
        """
        for name in values:
            if name in load.kept:
                values[name] = load.kept[name]
                continue
            target = load.targets[name]
            value = values[name] = forms.in_form(values[name], target)
            self._verify(load, name, value)
            if name in load.resize.keys:
                value = forms.in_form(_resize.folded(value, load.checkpoint), target)
            if name in load.in_place:
                value = first_tree.fill(load.in_place[name], value)
            values[name] = value

    def _verify(self, load: Load, name: str, value: Any) -> None:
        """Reports an inexact resume if the restored leaf `name` fails its saved checksum."""
        entry = load.reader.entries[name]
        form, saved = forms.form_of(value), entry.get("form", {})
        comparable = all(form[field] == saved.get(field) for field in ("kind", "dtype", "shape"))
        if comparable and digests.disagree(entry.get("digests", {}), digests.of(value)):
            message = f"what was restored from {load.checkpoint.url} is not what was saved"
            findings.note_difference(name, load.checkpoint.step, message)

    def _install(self, tree: Any, load: Load | None) -> None:
        """Assigns the loaded `tree` to `value`, as the last stage of a load.

        On a resume it also restores the random generators, and reports edited hyperparameters.
        `load` is `None` for a checkpoint that the `ManagedState` of laststep 0.1.0 wrote.
        """
        resumed = self._may_resume and self._joined
        self._value, self._may_resume = tree, False
        if self._first_step:
            self._first_step.begin_from(tree)
        if not resumed:
            return
        leaves = _leaves.named(tree)
        self._report_edits(load, leaves)
        up_to_date = load.in_place.keys() | load.kept.keys() | load.unchanged if load else set()
        self._must_be_read = bool(leaves.keys() - up_to_date)
        if load:
            self._finite.allow(load.reader.header.get("not_finite_at_start", {}))
            self._generators.load(load.reader.header, load.resize.generators, load.checkpoint.step)
            for item in load.reader.header.get("unsaved", ()):
                message = f"the steps had changed it, and it has started again: {_STATIC}"
                findings.note_difference(item, load.checkpoint.step, message)

    def _report_edits(self, load: Load | None, leaves: Mapping[str, Any]) -> None:
        """Reports each hyperparameter that the user has edited in the script since the save."""
        saved, decisions = (load.reader.entries, dict(load.decisions)) if load else ({}, {})
        unrecorded = {n: leaves[n] for n in leaves if "form" not in saved.get(n, {})}
        for name, value in edits.small_values(unrecorded).items():
            now, scheduled = self._built.get(name, value), edits.is_scheduled(name, leaves)
            if found := edits.decide_without_record(
                name, saved=value, now=now, scheduled=scheduled
            ):
                decisions[name] = found
        for name, decision in sorted(decisions.items()):
            if decision.action == "identifier":
                log.info("%s differs at each start, and keeps its saved value", name)
                self._built[name] = saved[name]["built"]  # so that it still counts as constant
            if decision.message:
                findings.note_edit(name, decision.message)
