"""Fine-tunes distilgpt2 on Python's documentation with TRL: SFT or DPO, by LoRA or QLoRA."""

import argparse
import hashlib
from pydoc_data.topics import topics

import datasets
import peft
import torch
import transformers
import trl

import laststep.transformers

WORDS = 6


def passages(count):
    """Returns pairs of a prompt and the words that follow it in the text."""
    words = " ".join(topics.values()).split()
    runs = [" ".join(words[at : at + WORDS]) for at in range(0, 2 * WORDS * count, WORDS)]
    return [(prompt, f" {rest}") for prompt, rest in zip(runs[::2], runs[1::2], strict=True)]


def dataset_for(method, count):
    pairs = passages(count)
    if method == "sft":
        return datasets.Dataset.from_list([{"prompt": a, "completion": b} for a, b in pairs])
    # DPO learns to prefer the true continuation to that of another prompt.
    rows = [
        {"prompt": prompt, "chosen": rest, "rejected": pairs[number - 1][1]}
        for number, (prompt, rest) in enumerate(pairs)
    ]
    return datasets.Dataset.from_list(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=["sft", "dpo"], default="sft")
    parser.add_argument("--qlora", action="store_true", help="quantize the base model to 4 bits")
    parser.add_argument("--layers", type=int, default=6, help="how many of its layers to keep")
    parser.add_argument("--samples", type=int, default=40)
    parser.add_argument("--output", default=".laststep/trl-output")
    args = parser.parse_args()

    transformers.set_seed(0)
    has_gpu = torch.cuda.is_available()
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2",
        n_layer=args.layers,
        quantization_config=four_bits if args.qlora else None,
    )
    kind, config = {
        "sft": (trl.SFTTrainer, trl.SFTConfig),
        "dpo": (trl.DPOTrainer, trl.DPOConfig),
    }[args.method]
    trainer = kind(
        model=model,
        args=config(
            output_dir=args.output,
            num_train_epochs=2,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            logging_steps=3,
            save_strategy="no",
            ddp_find_unused_parameters=False,
            use_cpu=not has_gpu,
            bf16=has_gpu,
            disable_tqdm=True,
        ),
        train_dataset=dataset_for(args.method, args.samples),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True),
    )
    laststep.transformers.attach(trainer)
    trainer.train()

    trainer.save_model()
    if trainer.is_world_process_zero():
        trained = [each.detach().flatten() for each in model.parameters() if each.requires_grad]
        weights = torch.cat(trained).view(torch.uint8).cpu().numpy()
        print(f"updates: {trainer.state.global_step}")
        print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
