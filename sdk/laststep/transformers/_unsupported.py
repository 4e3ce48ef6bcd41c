"""Refuses the Trainers that a job could not resume exactly."""

from __future__ import annotations

from typing import Any

from laststep._adapters import trainers
from laststep.errors import UsageError
from laststep.torch._checkpoint.tensors import is_sharded

_OWN_LOOP = "or write the loop yourself, with laststep.torch.State and Loader, which take a mesh"


def require_resumable(trainer: Any) -> None:
    """Raises `UsageError`, with the remedy, for settings that would lose state or hang a save."""
    args = trainer.args
    if getattr(args, "enable_jit_checkpoint", False):
        raise UsageError(
            "enable_jit_checkpoint saves on SIGTERM with no agreement between ranks, and laststep "
            "does that work instead: remove it from the TrainingArguments"
        )
    trainers.require_all_ranks(args.world_size, "without accelerators, set use_cpu=True")
    if trainer.is_deepspeed_enabled:
        settings = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
        if (size := settings.get("tensor_parallel", {}).get("autotp_size", 1)) > 1:
            raise UsageError(
                "laststep cannot resume a Trainer with tensor parallelism (autotp_size is "
                f"{size}): use ZeRO alone, {_OWN_LOOP}"
            )
    if args.optim.value.endswith("_layerwise"):
        raise UsageError(
            f"optim={args.optim.value} keeps an optimizer for each layer where no checkpoint has "
            f"it: use {args.optim.value.removesuffix('_layerwise')}"
        )
    config = args.parallelism_config or getattr(trainer.accelerator, "parallelism_config", None)
    for name in ("tp_size", "cp_size", "sp_size"):
        if (size := getattr(config, name, 1)) > 1:
            raise UsageError(
                f"laststep cannot resume a Trainer with tensor, context or sequence parallelism "
                f"({name} is {size}): use data parallelism or fsdp alone, {_OWN_LOOP}"
            )
    if not trainer.is_fsdp_enabled and any(map(is_sharded, trainer.model.parameters())):
        raise UsageError(
            "the model was sharded before the Trainer got it (by tp_plan, distributed_config or "
            "by hand), and the Trainer would save only rank 0's part of the optimizer: give it "
            f"the whole model and set fsdp in the TrainingArguments, {_OWN_LOOP}"
        )
