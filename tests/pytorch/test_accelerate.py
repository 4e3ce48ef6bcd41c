"""A loop with Accelerate's `prepare` and `accumulate` resumes as it runs without laststep."""

import os

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from laststep.errors import UsageError
from laststep.torch import Loader
from tests.pytorch.ranks import run_ranks
from tests.pytorch.resumes import Attempt, calm_and_resumed
from tests.pytorch.test_script_loaders import (
    no_difference,  # noqa: F401
    require_as_without_laststep,
    without_laststep,
)
from tests.pytorch.test_unsaved_loaders import keep_open, one_step

pytestmark = [
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
    pytest.mark.usefixtures("no_difference", "forget_the_accelerator"),
]


@pytest.fixture
def forget_the_accelerator():
    yield
    reset()


def reset():
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def new_accelerator(across_epochs=False, rng_types=None, scaled=False, **loading):
    import accelerate

    reset()
    plugin = accelerate.utils.GradientAccumulationPlugin(4, sync_with_dataloader=not across_epochs)
    accelerator = accelerate.Accelerator(
        cpu=True,
        gradient_accumulation_plugin=plugin,
        dataloader_config=accelerate.DataLoaderConfiguration(**loading),
        rng_types=rng_types,
    )
    if scaled:  # Accelerate builds one only for a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    return accelerator


class Noisy:
    """Draws from the generator that dropout uses too, and Accelerate loads it a batch ahead."""

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return index + torch.rand(1)


class NoisyStream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(20))


class Total:
    value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def shuffled(**options):
    return lambda size: DataLoader(Noisy(), size, True, **options)


def streamed(size):
    return DataLoader(NoisyStream(), size)


def accumulating(join, make, options, with_noise=True):
    accelerator = new_accelerator(**options)
    torch.manual_seed(accelerator.process_index)
    model = torch.nn.Sequential(torch.nn.Dropout(0.2 * with_noise), torch.nn.Linear(1, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader, total = make(2 // accelerator.num_processes), Total()
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    accelerator.register_for_checkpointing(total)
    job = join(accelerator=accelerator, **({"data": loader} if isinstance(loader, Loader) else {}))
    for epoch in range(3):
        for index, batch in enumerate(loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            total.value += (epoch + index) * batch.sum().item()
            if accelerator.sync_gradients:
                job.advance()
    weights, scale = [each.tolist() for each in model.parameters()], accelerator.scaler
    return weights, scheduler.get_last_lr(), total.value, scale and scale.get_scale()


CASES = {
    "shuffled": (shuffled(), {}),
    "a seedable sampler": (shuffled(), {"use_seedable_sampler": True}),
    "a stateful loader": (shuffled(), {"use_stateful_dataloader": True}),
    "updates across epochs": (shuffled(), {"across_epochs": True}),
    "a gradient scaler": (shuffled(), {"scaled": True}),
    "a dispatched stream": (streamed, {}),
}
ON_RANKS = CASES | {
    "synchronized generators": (shuffled(), {"rng_types": ["torch", "generator"]}),
    "a sharded stream": (streamed, {"dispatch_batches": False}),
    "persistent workers": (shuffled(num_workers=2, persistent_workers=True), {}),
}


@pytest.mark.parametrize(
    "case", ["shuffled", *(pytest.param(each, marks=pytest.mark.slow) for each in [*CASES][1:])]
)
def test_all_that_an_accelerator_holds_resumes_exactly(tmp_path, case):
    # Step 3 ends the first epoch, and step 4 is in the middle of the second.
    require_as_without_laststep(tmp_path, accumulating, *CASES[case], at=(3, 4))


def on_ranks(folder):
    rank = str(torch.distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    assert new_accelerator().num_processes == 2
    for name, case in ON_RANKS.items():
        try:
            require_as_without_laststep(folder / name, accumulating, *case, at=(3, 4))
        except AssertionError as error:
            raise AssertionError(name) from error


@pytest.mark.slow
def test_two_ranks_resume_exactly(tmp_path):
    run_ranks(2, on_ranks, tmp_path)


def test_a_prepared_loader_of_ours_accumulates_as_accelerates_own_does(tmp_path):
    rows = torch.arange(20.0)[:, None]
    arguments = (lambda size: Loader(rows, size), {}, False)
    calm, resumed = calm_and_resumed(tmp_path, accumulating, *arguments, at=(3, 4))
    expected = accumulating(without_laststep, lambda size: DataLoader(rows, size), {}, False)
    assert resumed[3] == resumed[4] == calm == expected


def test_a_prepared_loader_outside_the_state_is_refused(tmp_path):
    def make():
        return new_accelerator().prepare(DataLoader(range(8)))

    with pytest.raises(UsageError, match="feeds the steps and is not in the State"):
        Attempt(tmp_path).run(one_step, make, keep_open)
