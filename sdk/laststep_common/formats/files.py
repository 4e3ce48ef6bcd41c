"""Names and describes the files inside a checkpoint's folder."""

from __future__ import annotations

from pathlib import Path

TRANSFORMERS_FILE = "trainer_state.json"
LIGHTNING_FILE = "lightning.ckpt"


def stays_inside(name: str) -> bool:
    is_text = name.encode(errors="replace").decode() == name and "\0" not in name
    return is_text and not {"", ".", ".."} & set(name.split("/"))


def checksum_text(crc32: int) -> str:
    return f"crc32:{crc32:08x}"


def rank_folder(rank: int) -> str:
    """The folder, in a checkpoint, that no other rank writes to."""
    return f"rank-{rank:05d}"


def is_from_trainer(directory: Path) -> bool:
    """In such a checkpoint, the `State` holds only the adapter's own bookkeeping."""
    return any((directory / name).exists() for name in (TRANSFORMERS_FILE, LIGHTNING_FILE))
