"""Captures one step's model input and learning rates, in any PyTorch script.

The hooks are PyTorch's global ones, and are there for a single step. So no module or optimizer
ever holds one, and `deepcopy`, `pickle` and TorchScript do not meet them. They only keep
references, and run no operation on a tensor. Code that `torch.compile` has compiled would be
compiled again if they came and went, so a process that compiles gets none.
"""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Iterable
from typing import Any

from laststep._resume_check import digests

_COMPILE_WARNING = r"Using `torch.compile\(module\)` when there are global hooks"


def learning_rates(optimizers: Iterable[Any]) -> list[float]:
    """Returns the learning rate of each parameter group, except those that are tensors on a GPU."""
    rates = (group.get("lr") for optimizer in optimizers for group in optimizer.param_groups)
    return [
        float(rate)
        for rate in rates
        if rate is not None and not (digests.is_tensor(rate) and rate.device.type != "cpu")
    ]


class StepHooks:
    """Captures the model's input and the learning rates of one step, with global PyTorch hooks.

    Call `install` before the step. Call `remove` after it, which returns what was captured.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._handles: dict[str, Any] = {}
        self._compiles = self._watching_compiler = False
        self._inputs: list[tuple[Any, int]] = []
        self._rates: dict[int, list[float]] = {}

    def install(self, *, optimizers: bool) -> None:
        """Installs a global hook that captures the input of the next step's first forward pass.

        If `optimizers` is true, a second hook captures the learning rates at each
        `optimizer.step()`. No hook is installed in a process that uses `torch.compile`.
        """
        self.remove()
        if not self._is_safe():
            return
        modules = sys.modules["torch.nn.modules.module"]
        self._handles["forward"] = modules.register_module_forward_pre_hook(self._on_forward)
        if optimizers:
            register = sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook
            self._handles["step"] = register(self._on_optimizer_step)

    def forget_inputs(self) -> None:
        """Discards the model input that has been captured so far."""
        self._inputs = []

    def remove(self) -> tuple[list[Any], list[float]]:
        """Removes the hooks, and returns the model inputs and learning rates that they captured."""
        for name in list(self._handles):
            self._handles.pop(name).remove()
        inputs, rates = self._inputs, self._rates
        self._inputs, self._rates = [], {}
        # A buffer that has been refilled since no longer holds this step's batch.
        intact = all(tensor._version == version for tensor, version in inputs)
        tensors = [tensor for tensor, _ in inputs] if intact else []
        return tensors, [rate for own in rates.values() for rate in own]

    def _is_safe(self) -> bool:
        """Returns whether hooks can be installed without making `torch.compile` compile again."""
        # Making any optimizer imports the compiler, so a script that trains has it.
        dynamo = sys.modules.get("torch._dynamo")
        backends = getattr(getattr(dynamo, "eval_frame", None), "cached_backends", None)
        if dynamo is None or backends is None or self._compiles or any(backends.values()):
            return False
        if not self._watching_compiler:
            # A script may call `torch.compile` while the hooks are there.
            dynamo.on_compile_start(self._on_compile)
            warnings.filterwarnings("ignore", _COMPILE_WARNING)
            self._watching_compiler = True
        return True

    def _on_compile(self, *_: object) -> None:
        self._compiles = True
        self.remove()

    def _on_forward(self, module: Any, arguments: tuple[Any, ...]) -> None:
        torch = sys.modules["torch"]
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        if next(module.parameters(), None) is None:  # such as a transform in the data pipeline
            return
        training = module.training and torch.is_grad_enabled()
        tensors = [leaf for leaf in digests.content(arguments[:1]) if digests.is_tensor(leaf)]
        if training and not tensors:  # it was called with keywords, which a submodule will get
            return
        # Only the step's first call counts. A later one may be given what the weights produced.
        if handle := self._handles.pop("forward", None):
            handle.remove()
        if training and not any(each.requires_grad or each.is_inference() for each in tensors):
            self._inputs = [(tensor, tensor._version) for tensor in tensors]

    def _on_optimizer_step(self, optimizer: Any, *_: object) -> None:
        if not sys.modules["torch"].compiler.is_compiling():
            self._rates.setdefault(id(optimizer), learning_rates([optimizer]))
