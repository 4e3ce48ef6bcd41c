"""A Transformers script with the habits that `spec.attach` must bear. It takes OUTPUT HABIT..."""

import contextlib
import hashlib
import subprocess
import sys

import torch
import transformers

output, *habits = sys.argv[1:]
FITS = "import torch; torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step(); print('fitted')"


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(torch.dropout(x, 0.2, self.training)) - labels).std()}


class Loud(transformers.Trainer):
    def train(self, *args, **kwargs):
        print("the subclass trains")
        return super().train(*args, **kwargs)


class Probe(transformers.TrainerCallback):
    def on_train_end(self, args, state, control, **_):
        print("probed:", trainer_of(transformers.Trainer, "probe").train().global_step)
        subprocess.run([sys.executable, "-c", FITS], check=True)


def trainer_of(kind, name):
    torch.manual_seed(0)
    rows = [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(12)]
    arguments = transformers.TrainingArguments(
        f"{output}/{name}",
        per_device_train_batch_size=3,
        max_steps=6,
        save_steps=2,
        use_cpu=True,
        disable_tqdm=True,
    )
    return kind(Model(4, 1), arguments, train_dataset=rows, eval_dataset=rows)


trainer = trainer_of(Loud, "run")
if "attaches" in habits:
    import laststep.transformers

    laststep.transformers.attach(trainer)
if "probes" in habits:
    trainer.add_callback(Probe())
trainer.evaluate()
last = transformers.trainer_utils.get_last_checkpoint(trainer.args.output_dir)
trainer.train(resume_from_checkpoint=last)
print("updates:", trainer.state.global_step)
print("sha256:", hashlib.sha256(trainer.model.weight.detach().numpy().tobytes()).hexdigest())
if "goes-on" in habits:
    with contextlib.suppress(Exception):
        trainer_of(transformers.Trainer, "second").train()
