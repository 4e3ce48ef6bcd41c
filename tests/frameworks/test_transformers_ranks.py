"""The Trainer on several ranks. This file is also the program that forks them."""

import contextlib
import dataclasses
import errno
import multiprocessing
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers

from laststep import Checkpoint, UsageError
from tests.frameworks.test_transformers_changes import AddsGroup, FreezesAtFirst, frozen_body
from tests.frameworks.trainers import (
    SEEN,
    Jobs,
    ShuffledStream,
    Small,
    Stream,
    build,
    masking,
    passages,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """Runs every scenario in one program, so that Transformers is imported once."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", __name__, folder]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=550)
    return lambda name: [each.read_text() for each in sorted(folder.glob(f"{name}/result-*"))]


def masks_and_streams_resume_exactly(train):
    options = {"model": Small, "collator": masking(), "max_steps": 5}
    train.check_resumes(data=passages(18), ddp_find_unused_parameters=False, **options)
    train.check_resumes(data=ShuffledStream, gradient_accumulation_steps=1, **options)
    for dispatches, data in [(True, passages(15)), (False, Stream)]:
        config = {"dispatch_batches": dispatches}
        train.check_resumes(data=data, accelerator_config=config, **options)


class Normalized(Small):
    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.BatchNorm1d(4)


def each_rank_keeps_its_own_buffers(train):
    train.check_resumes([2], model=Normalized, ddp_broadcast_buffers=False)


def a_layer_may_be_unfrozen_only_if_ddp_knows_it(train):
    train.check_resumes([1, 3], model=Small, callbacks=[FreezesAtFirst])
    with pytest.raises(UsageError, match=r"frozen before trainer\.train.*on_train_begin"):
        train(build(train.folder, model=frozen_body, callbacks=[AddsGroup]))


def a_failure_that_may_be_between_collectives_is_raised(train):
    class Gathering(transformers.Trainer):
        def save_model(self, *args, **kwargs):
            super().save_model(*args, **kwargs)

    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "no space"))
    with mock.patch("torch.save", full), mock.patch("concurrent.futures.Future.result") as result:
        assert train(build(train.folder, model=Small, max_steps=2)).step == 2
        assert result.call_count == 3
        with pytest.raises(OSError, match="no space"):
            train(build(train.folder, model=Small, kind=Gathering))


@contextlib.contextmanager
def fsdp_on_cpus():
    """Accelerate turns FSDP on only for accelerators, though FSDP2 runs on gloo too."""
    plain = accelerate.state.AcceleratorState.__init__

    def init(state, *args, fsdp_plugin=None, **kwargs):
        plain(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            accelerate.PartialState().distributed_type = state.distributed_type

    with mock.patch.object(accelerate.state.AcceleratorState, "__init__", init):
        yield


def shards(trainer):
    weights = [each.full_tensor().tolist() for each in trainer.model.parameters()]
    return weights, [each.get("loss") for each in trainer.state.log_history]


def fsdp_resumes_exactly_and_raises_a_failed_save(train):
    with fsdp_on_cpus():
        for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
            options = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": kind}}
            train.check_resumes([1, 3], shards, collator=masking(), **options)
        trainer = build(train.folder, fsdp=True, fsdp_config={"version": 2})
        # On both ranks, since no job is here to end the one that would be left waiting.
        trainer._save_rng_state = mock.Mock(side_effect=OSError(errno.ENOSPC, "no space"))
        with pytest.raises(OSError, match="no space"):
            train(trainer)


def a_model_with_tensor_parallelism_is_refused(train):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def model():
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        return parallelize_module(Small(), mesh, {"head": ColwiseParallel()})

    with pytest.raises(UsageError, match=r"sharded before the Trainer.*set fsdp"):
        train(build(train.folder, model=model))


def a_resize_goes_on_with_the_next_sample(train):
    """Runs on two ranks, and then on three."""
    rows = [each["input_ids"].tolist() for each in passages(26)]

    class Rows(Stream):
        def __iter__(self):
            return iter(passages(26))

    for name, data in {"indexed": passages(26), "stream": Rows}.items():
        options = {"model": Small, "data": data, "gradient_accumulation_steps": 1, "max_steps": 7}
        link, seen = train.folder.parent / name, train.folder.parent / f"{name}.seen"
        if dist.get_world_size() == 2:
            save = train(build(train.folder, **options)).saves[1]
            first = gathered(SEEN[:2])
            if dist.get_rank() == 0:
                link.symlink_to(save.directory)
                torch.save(first, seen)
        else:
            save = Checkpoint(link, str(link), 2, "periodic", world_size=2)
            train(build(train.folder, **options), dataclasses.replace(save, rank=dist.get_rank()))
            assert sorted(torch.load(seen) + gathered(SEEN[:3])) == sorted(rows)


def gathered(batches):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, batches)
    return [row for each in everyone for batch in each for row in batch]


SCENARIOS = {
    masks_and_streams_resume_exactly: [2],
    each_rank_keeps_its_own_buffers: [2],
    a_layer_may_be_unfrozen_only_if_ddp_knows_it: [2],
    a_failure_that_may_be_between_collectives_is_raised: [2],
    fsdp_resumes_exactly_and_raises_a_failed_save: [2],
    a_model_with_tensor_parallelism_is_refused: [2],
    a_resize_goes_on_with_the_next_sample: [2, 3],
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_scenario_passes_on_all_its_ranks(errors, scenario):
    results = errors(scenario.__name__)
    assert results == ["passed"] * sum(SCENARIOS[scenario]), "\n".join(results)


def run_rank(scenario, folder, rank, size):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {name: str(value) for name, value in place.items()}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store-{size}", timedelta(seconds=60)
    dist.init_process_group("gloo", store, timeout, size, rank)
    result = "passed"
    try:
        with mock.patch("laststep._resume_check.findings.note_difference") as differences:
            scenario(Jobs(folder / str(size), rank, size))
        assert not differences.call_args_list
        dist.barrier()
    except BaseException:
        result = traceback.format_exc()
    (folder / f"result-{size}-{rank}").write_text(result)


def main(root):
    transformers.Trainer, transformers.DataCollatorForLanguageModeling  # noqa: B018 - imports them
    context = multiprocessing.get_context("fork")
    for scenario, sizes in SCENARIOS.items():
        (folder := root / scenario.__name__).mkdir()
        for size in sizes:
            ranks = [
                context.Process(target=run_rank, args=(scenario, folder, rank, size))
                for rank in range(size)
            ]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
