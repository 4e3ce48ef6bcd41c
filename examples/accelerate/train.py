"""A small byte-level language model, trained with Accelerate. Three lines make it preemptible."""

import argparse
import hashlib
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader

import laststep.torch  # added

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=4)
set_seed(0, device_specific=True)

CONTEXT = 8
text = torch.tensor(list(Path(argparse.__file__).read_bytes()[:1000]))
loader = DataLoader(text.unfold(0, CONTEXT + 1, 1), batch_size=16, shuffle=True)
model = nn.Sequential(
    nn.Embedding(256, 16), nn.Flatten(), nn.Dropout(0.1), nn.Linear(CONTEXT * 16, 256)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

job = laststep.join(laststep.torch.State(accelerator=accelerator))  # added
for epoch in range(args.epochs):
    for batch in loader:
        with accelerator.accumulate(model):
            loss = F.cross_entropy(model(batch[:, :-1]), batch[:, -1])
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")
            job.advance()  # added

weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
accelerator.print(f"updates: {int(optimizer.state[next(model.parameters())]['step'])}")
accelerator.print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")
accelerator.end_training()
