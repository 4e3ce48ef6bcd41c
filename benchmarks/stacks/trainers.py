"""Trains with one stack, as one rank, and writes the time at which each step began.

    python -m benchmarks.stacks.trainers STACK FOLDER STEPS WIDTH [OWN_SAVES_EVERY]

With the last argument, the stack saves by itself and laststep is not imported.
"""

import json
import sys
import time
from pathlib import Path

import torch
from torch import nn

STACK, FOLDER, STEPS, WIDTH = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
OWN_SAVES_EVERY = int(sys.argv[5]) if sys.argv[5:] else None
BATCH, LAYERS, RATE = 8, 8, 1e-5
starts = []


def timed(module):
    module.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    return module


def network():
    layers = (
        each for _ in range(LAYERS) for each in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
    )
    return timed(nn.Sequential(*layers))


def data():
    return torch.utils.data.DataLoader(torch.randn(STEPS * BATCH, WIDTH), BATCH, shuffle=True)


def loop(loader, train, save, **items):
    """Runs a script's own loop, which either calls `save` or has laststep save `items`."""
    if OWN_SAVES_EVERY:
        for step, batch in enumerate(loader, 1):
            train(batch)
            if step % OWN_SAVES_EVERY == 0:
                save(FOLDER / f"step-{step}")
        return
    import laststep.torch

    job = laststep.join(laststep.torch.State(**items))
    for batch in loader:
        train(batch)
        job.advance()
    job.finish()


def with_deepspeed(stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled now
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "optimizer": {"type": "AdamW", "params": {"lr": RATE, "torch_adam": True}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2 * WIDTH * WIDTH},
    }
    engine, loader = deepspeed.initialize(model=network(), config=config)[0], data()

    def train(batch):
        engine.backward((engine(batch) - batch).square().mean())
        engine.step()

    loop(loader, train, engine.save_checkpoint, engine=engine, data=loader)


def with_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), network()
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    model, optimizer, loader = accelerator.prepare(model, optimizer, data())

    def train(batch):
        with accelerator.accumulate(model):
            accelerator.backward((model(batch) - batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()

    loop(loader, train, accelerator.save_state, accelerator=accelerator)


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def training_step(self, batch):
            return (self.layers(batch) - batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), RATE)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=OWN_SAVES_EVERY)
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        default_root_dir=FOLDER,
        callbacks=[saving] if OWN_SAVES_EVERY else [],
        enable_checkpointing=bool(OWN_SAVES_EVERY),
        enable_progress_bar=False,
        logger=False,
    ).fit(Model(), data())


def language_model():
    """Returns a GPT-2 of about the size of `network`, its samples, and a Trainer's arguments."""
    import transformers

    config = transformers.GPT2Config(
        vocab_size=256, n_positions=16, n_embd=WIDTH // 2, n_layer=3, n_head=2
    )
    model = transformers.GPT2LMHeadModel(config)
    timed(model.transformer.wte)
    samples = [{"input_ids": x, "labels": x} for x in torch.randint(256, (STEPS, BATCH)).tolist()]
    arguments = {
        "output_dir": FOLDER,
        "max_steps": STEPS,
        "per_device_train_batch_size": 1,
        "save_strategy": "steps" if OWN_SAVES_EVERY else "no",
        "save_steps": OWN_SAVES_EVERY or STEPS,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
    }
    return model, samples, arguments


def with_transformers():
    from transformers import Trainer, TrainingArguments

    model, samples, arguments = language_model()
    Trainer(model, TrainingArguments(**arguments), train_dataset=samples).train()


def with_trainer_fsdp():
    from transformers import Trainer, TrainingArguments

    from tests.frameworks.scripts.sharding_on_cpus import allow_fsdp

    allow_fsdp()
    model, samples, arguments = language_model()
    arguments = TrainingArguments(**arguments, fsdp="full_shard auto_wrap")
    Trainer(model, arguments, train_dataset=samples).train()


def with_trl():
    import datasets
    import tokenizers
    import transformers
    import trl

    model, samples, arguments = language_model()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
    trl.SFTTrainer(
        model,
        trl.SFTConfig(**arguments, bf16=False, gradient_checkpointing=False),
        train_dataset=datasets.Dataset.from_list(samples),
        processing_class=transformers.TokenizersBackend(tokenizer_object=words, eos_token="<end>"),
    ).train()


if __name__ == "__main__":
    torch.manual_seed(0)
    name, *options = STACK.split("-zero")
    globals()[f"with_{name}"](*map(int, options))
    (FOLDER / "starts.json").write_text(json.dumps(starts))
