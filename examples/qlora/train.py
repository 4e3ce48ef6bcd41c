"""Tunes LoRA adapters on a 4-bit language model with an 8-bit optimizer, in a loop of its own."""

import argparse
import hashlib
import inspect

import bitsandbytes
import peft
import torch
import transformers

import laststep.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilgpt2")
parser.add_argument("--steps", type=int, default=12)
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
quantization = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
)
base = transformers.AutoModelForCausalLM.from_pretrained(
    args.model, quantization_config=quantization, device_map=device
)
model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_dropout=0.1)).train()
trained = [each for each in model.parameters() if each.requires_grad]
optimizer = bitsandbytes.optim.AdamW8bit(trained, lr=1e-3)

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(inspect.getdoc(argparse)).input_ids, device=device)

job = laststep.join(laststep.torch.State(model=model, optimizer=optimizer))
for _ in job.steps(args.steps):
    batch = tokens.unfold(0, 16, 1)[torch.randint(len(tokens) - 16, [1])]
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

weights = torch.cat([each.detach().flatten() for each in trained]).cpu()
print(f"weights sha256: {hashlib.sha256(weights.numpy()).hexdigest()}")
