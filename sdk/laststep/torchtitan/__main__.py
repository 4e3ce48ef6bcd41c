"""Runs `torchtitan.train` with the same arguments, and attaches laststep to its Trainer."""

import functools
import importlib
from typing import Any

from laststep.torchtitan import attach


def main() -> None:
    """Runs torchtitan's command. A subclass of the Trainer that a recipe names is attached too."""
    kind = importlib.import_module("torchtitan.trainer").Trainer
    build = kind.__init__

    @functools.wraps(build)
    def build_and_attach(trainer: Any, *args: Any, **kwargs: Any) -> None:
        build(trainer, *args, **kwargs)
        attach(trainer)

    kind.__init__ = build_and_attach
    importlib.import_module("torchtitan.train").main()


if __name__ == "__main__":
    main()
