"""Installs an import hook that adapts torchrun, in each Python under `launch: PerWorker`.

The launcher puts this folder first in `PYTHONPATH`, so Python imports this module at its start. The
command's text cannot be rewritten instead: torchrun's flags may come from a script file, or from
Accelerate's configuration.
"""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path


class _TorchrunFinder:
    """An import hook that calls `torchrun.adapt` once torchrun's launcher API has been imported."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        """Intercepts the import of `torch.distributed.launcher.api`, to patch it once it is loaded.

        For any other module it returns `None`, which leaves the import to Python.
        """
        if name != "torch.distributed.launcher.api":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                from laststep.launcher import torchrun

                torchrun.adapt(module)

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def _run_shadowed_sitecustomize() -> None:
    """Runs the image's own `sitecustomize`, which this module hides, if there is one."""
    here = Path(__file__).parent
    elsewhere = [entry for entry in sys.path if Path(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__, elsewhere)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _TorchrunFinder())
_run_shadowed_sitecustomize()
