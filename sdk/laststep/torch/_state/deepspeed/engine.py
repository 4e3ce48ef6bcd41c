"""Turns a DeepSpeed engine into the items that save it, or refuses it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from laststep.torch._introspection.heap import is_a
from laststep.torch._parallel import mesh
from laststep.torch._parallel.layout import Layout
from laststep.torch._state.deepspeed import partitions
from laststep.torch._state.deepspeed.optimizer import EngineOptimizer
from laststep.torch._state.deepspeed.weights import EngineModule
from laststep.torch._state.items import Item, Scheduler
from laststep.torch._state.optimizers import Parameters

PASS_THE_ENGINE = "pass the engine itself, as in State(engine=engine)"
_SAVE_IT_YOURSELF = (
    "Turn that off, or give laststep.join() an object whose save(checkpoint) and load(checkpoint) "
    "call engine.save_checkpoint(checkpoint.directory) and "
    "engine.load_checkpoint(checkpoint.directory)"
)


def is_engine(value: Any) -> bool:
    """Returns whether `value` is a DeepSpeed engine."""
    return is_a(value, "DeepSpeedEngine")


def needs_its_engine(value: Any) -> bool:
    """Returns whether `value` is an engine, or a part of one that cannot be saved on its own."""
    parameters = getattr(value, "__dict__", {}).get("_parameters", {})
    is_partitioned = any(hasattr(each, "ds_tensor") for each in parameters.values())
    return is_partitioned or is_a(value, "DeepSpeedEngine", "DeepSpeedOptimizer")


def parts_of(values: Iterable[Any]) -> list[Any]:
    """Returns the model, the optimizers and the scheduler of each engine among `values`."""
    names = ("module", "optimizer", "basic_optimizer", "lr_scheduler")
    parts = (getattr(each, name) for each in values if is_engine(each) for name in names)
    return [part for part in parts if part is not None]


def without_parts(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a State's arguments without the models, optimizers and schedulers of its engines."""
    held = set(map(id, parts_of(given.values())))
    return {name: value for name, value in given.items() if id(value) not in held}


def items_of_engine(name: str, engine: Any, parameters: Parameters) -> Iterator[Item]:
    """Yields the items that save an engine. That of its model is called `name`.

    Raises `TypeError` for an engine with state that they would miss.
    """
    if feature := next(_unsupported(engine), None):
        raise TypeError(
            f"{name} is a DeepSpeed engine with {feature}, which State cannot save exactly. "
            + _SAVE_IT_YOURSELF
        )
    if engine.training_dataloader is not None:
        raise TypeError(
            f"{name} is a DeepSpeed engine with training_data=, whose loader cannot resume in "
            "mid-epoch. Leave that argument out, build a DataLoader, and add it to the State"
        )
    yield EngineModule(name, engine)
    if partitions.inner_optimizers(engine):
        yield EngineOptimizer(f"{name}.optimizer", engine, parameters)
    if engine.lr_scheduler is not None:
        yield Scheduler(f"{name}.lr_scheduler", engine.lr_scheduler)
    others = {
        "scaler": vars(engine).get("torch_autocast_z0_gradscaler")
        or getattr(engine.optimizer, "torch_autocast_gradscaler", None),
        "random_ltd": vars(engine).get("random_ltd_scheduler"),
    }
    yield from (Item(f"{name}.{key}", each) for key, each in others.items() if each is not None)


def layouts(items: Iterable[Item]) -> list[Layout]:
    """Returns which ranks are data parallel, according to each engine among a State's items."""
    groups = (each.engine.data_parallel_group for each in items if isinstance(each, EngineModule))
    return [layout for group in groups if (layout := mesh.named_layout(None, group))]


def _unsupported(engine: Any) -> Iterator[str]:
    """Yields the name of each feature of an engine that keeps state out of the items' reach."""
    zero = engine._config.zero_config
    for setting in ("offload_optimizer", "offload_param"):
        if getattr(getattr(zero, setting), "device", None) == "nvme":
            yield f"{setting} to NVMe"
    for setting in ("zenflow", "zeropp_loco_param", "zero_quantized_nontrainable_weights"):
        if getattr(zero, setting, None):
            yield setting
    if vars(engine).get("quantizer"):
        yield "quantize_training"
    if is_a(engine.basic_optimizer, "OnebitAdam", "OnebitLamb", "ZeroOneAdam"):
        yield type(engine.basic_optimizer).__name__
    if partitions.inner_optimizers(engine) and not partitions.is_known(engine):
        yield type(engine.optimizer).__name__
