"""torchtitan's Llama 3 debug model, which learns this repository's manual byte by byte.

Nothing here concerns laststep. The wheel of torchtitan has no tokenizer and no data, and without a
GPU it needs the stand-ins of `on_cpu.py`.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from datasets import Dataset
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.models.llama3.config_registry import llama3_debugmodel

from examples.torchtitan import on_cpu


class ByteTokenizer(BaseTokenizer):
    """Takes each byte of a text as a token."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        """Has no settings."""

    def __init__(self, config, tokenizer_path):
        super().__init__()
        self.eos_id = 256

    def encode(self, text, add_bos, add_eos):
        return [*text.encode(), self.eos_id]

    def decode(self, tokens):
        return bytes(token for token in tokens if token != self.eos_id).decode(errors="replace")

    def get_vocab_size(self):
        return self.eos_id + 1


def paragraphs(path):
    return Dataset.from_dict({"text": Path(path).read_text().split("\n\n")})


def debugmodel():
    """Returns the configuration that `--config debugmodel` names."""
    DATASETS["manual"] = DatasetConfig("docs/architecture.md", paragraphs, lambda row: row["text"])
    config = llama3_debugmodel()
    config.tokenizer = ByteTokenizer.Config()
    config.dataloader.dataset = "manual"
    config.hf_assets_path = "."
    config.training.local_batch_size, config.training.seq_len = 2, 32
    config.debug.seed = 0
    if not hasattr(torch.distributed, "set_timeout"):  # torchtitan 0.3 expects more than 2.13 has
        config.parallelism.spmd_backend = "partial_dtensor"
        torch.distributed.set_timeout = torch.distributed.distributed_c10d._set_pg_timeout
    if not torch.cuda.is_available():
        on_cpu.adapt(config)
    return config
