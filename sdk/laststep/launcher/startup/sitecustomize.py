"""Python runs this at its start, under `launch: PerWorker`. It waits for torchrun to be imported.

A command's text cannot be rewritten instead: torchrun's flags may come from a script file, or from
Accelerate's configuration.
"""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path


class _TorchrunFinder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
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
    here = Path(__file__).parent
    elsewhere = [entry for entry in sys.path if Path(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__, elsewhere)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _TorchrunFinder())
_run_shadowed_sitecustomize()
