"""Fine-tunes a causal language model with Hugging Face's Trainer, sharded by FSDP or DeepSpeed."""

import argparse
import hashlib
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import laststep.transformers

CONTEXT = 16


def sharding(stage):
    """Returns the TrainingArguments for a stage of DeepSpeed's ZeRO, or for FSDP2 if it is None."""
    if stage is None:
        return {"fsdp": "full_shard auto_wrap", "use_cpu": not torch.cuda.is_available()}
    zero = {"stage": stage, "reduce_bucket_size": "auto", "allgather_bucket_size": 5e7}
    zero["stage3_gather_16bit_weights_on_model_save"] = True  # for save_model(), at the end
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return {"deepspeed": dict.fromkeys(automatic, "auto") | {"zero_optimization": zero}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zero", type=int, choices=[1, 2, 3], help="use DeepSpeed, and not FSDP")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--samples", type=int, default=320, help="passages to train on")
    parser.add_argument("--output", default=".laststep/transformers-sharded-output")
    args = parser.parse_args()

    # Before the model, so that ZeRO-3 shards it as it loads.
    arguments = transformers.TrainingArguments(
        output_dir=args.output,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **sharding(args.zero),
    )
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, model_max_length=10**9)
    words = " ".join(topics.values()).split()[: args.samples * CONTEXT]
    rows = torch.tensor(tokenizer.encode(" ".join(words))).unfold(0, CONTEXT, CONTEXT)
    passages = [{"input_ids": row, "labels": row} for row in rows[: args.samples]]

    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=passages)
    laststep.transformers.attach(trainer)
    trainer.train()

    trainer.save_model()
    if trainer.is_world_process_zero():
        weights = Path(args.output, "model.safetensors").read_bytes()
        print(f"updates: {trainer.state.global_step}")
        print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
