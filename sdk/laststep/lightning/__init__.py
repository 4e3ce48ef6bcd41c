"""Makes Lightning's `Trainer` save on a preemption notice and resume exactly, in mid-epoch too.

Add a `Callback` to the Trainer's callbacks. A script that imports `pytorch_lightning` rather than
`lightning` gets a callback for that package. The first use of `Callback` raises `ImportError`
unless a supported release of Lightning is installed.
"""

# `_callback` checks the Trainer, and creates a `_fit.Fit` for each call of `fit()`. That joins the
# job and counts the steps. It saves and restores through `_model` (weights, optimizers and
# attributes), `_data` (the loaders), `_settings` (the Trainer's arguments) and `_writing`
# (Lightning's own file). `_builtins` tells Lightning's own callbacks from the script's.

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from laststep.lightning._callback import Callback

__all__ = ["Callback"]


def __getattr__(name: str) -> Any:
    # Imported on first use: by then the script has chosen `lightning` or `pytorch_lightning`.
    if name in __all__:
        return importlib.import_module(f"{__name__}._callback").Callback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
