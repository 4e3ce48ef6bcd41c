"""Tracks whether a State has joined, loaded and trained, to tell a resume from a later load."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Lifecycle:
    """Records whether a State has joined, loaded a checkpoint and begun to train in this process.

    That tells a resume from a load that the script asks for later.
    """

    joined: bool = False
    """Whether `laststep.join` has been called with the State."""
    loaded: bool = False
    """Whether a checkpoint has been loaded into the State."""
    loop_started: bool = False
    """Whether the training loop has been seen to start."""
    stepped: bool = False
    """Whether the attempt's first step has ended."""

    def begin_load(self) -> bool:
        """Notes that a checkpoint is being loaded, and returns whether that resumes the run.

        Only the first load before training resumes. Any later load is one that the script has asked
        for, such as a load of its best weights.
        """
        is_resume = not (self.loaded or self.loop_started or self.stepped)
        self.loaded = True
        return is_resume

    def begin_loop(self) -> bool:
        """Notes that a training loop starts, and returns whether it is the first to do so."""
        is_first, self.loop_started = not self.loop_started, True
        return is_first
