"""Keeps the tokenizer's files in memory, since making them takes longer than saving an adapter."""

from __future__ import annotations

import tempfile
import types
from pathlib import Path
from typing import Any

from laststep._adapters import trainers


class TokenizerFiles:
    """Has the Trainer's tokenizer or processor save itself once, and copies that into each save."""

    def __init__(self) -> None:
        self._owner: Any = None
        self._files: dict[Path, bytes] = {}

    def read(self, trainer: Any) -> None:
        """Gets the files of the Trainer's tokenizer, unless it has them already."""
        if (owner := _tokenizer_of(trainer)) is None or owner is self._owner:
            return
        with tempfile.TemporaryDirectory() as folder:
            owner.save_pretrained(folder)
            files = (each for each in Path(folder).rglob("*") if each.is_file())
            self._files = {each.relative_to(folder): each.read_bytes() for each in files}
        self._owner = owner

    def stand_in(self, trainer: Any, patches: trainers.Patches) -> None:
        """Makes the Trainer write the kept files, for as long as `patches` last."""
        if trainer.args.process_index == 0 and _tokenizer_of(trainer) is not None:
            self.read(trainer)
            writer = types.SimpleNamespace(save_pretrained=self._write)
            patches.set(trainer, "processing_class", writer)

    def _write(self, folder: str) -> None:
        for name, content in self._files.items():
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def _tokenizer_of(trainer: Any) -> Any:
    """Returns the object that the Trainer saves beside the model, or `None`."""
    if trainer.processing_class is not None:
        return trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None)
