"""Commands that know nothing of laststep end as they do without it, given `spec.attach`."""

import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.frameworks.examples import LASTSTEP, ROOT, manifest_of, run_example
from tests.frameworks.trainer_jobs import ending
from tests.stacks.environments import stack_variables
from tests.support.ports import free_ports

CLASSIFIER, TRL = "attach/lightning-cli.yaml", "attach/trl.yaml"
TINY_MODEL = """
import sys, transformers
transformers.set_seed(0)
tokenizer = transformers.ByT5Tokenizer()
config = transformers.GPT2Config(
    vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
)
transformers.GPT2LMHeadModel(config).save_pretrained(sys.argv[1])
tokenizer.save_pretrained(sys.argv[1])
"""


def variables_of(stack, **more):
    variables = stack_variables(stack) | {"OMP_NUM_THREADS": "1", **more}
    return variables | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"}


def without_laststep(example, arguments, variables):
    """Runs the example's command by itself, and returns its output."""
    trainer = manifest_of(example)["spec"]["template"]["spec"]["containers"][0]
    command = [*trainer["command"], *trainer.get("args", []), *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_lightning_cli_ends_bit_for_bit(tmp_path):
    variables, root = variables_of("lightning-cli"), "--trainer.default_root_dir"
    one_node = ["--trainer.num_nodes=1", "--trainer.devices=2", root, tmp_path / "plain"]
    plain = without_laststep(CLASSIFIER, one_node, variables)

    run = run_example(
        CLASSIFIER,
        tmp_path,
        args=[root, tmp_path / "output"],
        env=variables,
        preempt_at=["3:1", "15:0"],
        kill_at=["20:1"],
    )

    assert (run.counts, run.summary["differences"]) == ((4, 3, 0), [])
    assert ending(run) == (24, re.search(r"sha256: (\w+)", plain)[1])


def test_lightning_cli_passes_a_drill(tmp_path):
    manifest = manifest_of(CLASSIFIER)
    manifest["spec"]["workers"] = 1
    manifest["spec"]["template"]["spec"]["containers"][0]["args"] += [
        "--trainer.num_nodes=1",
        f"--trainer.default_root_dir={tmp_path}",
    ]
    done = subprocess.run(
        [*LASTSTEP, "drill", "-", "--steps=8", "-o", "json"],
        input=yaml.safe_dump(manifest),
        cwd=ROOT,
        env=os.environ | variables_of("lightning-cli"),
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    verdict = json.loads(done.stdout)
    assert (verdict["same"], verdict["steps"], bool(verdict["resumed_at"])) == (True, 8, True)


class Sft:
    """Runs the `trl sft` example on a tiny model. `plain` has its weights without laststep."""

    def __init__(self, folder):
        self.variables = variables_of("trl", HF_HOME=str(folder / "cache"), HF_HUB_OFFLINE="1")
        subprocess.run([sys.executable, "-c", TINY_MODEL, folder / "model"], check=True)
        self.arguments = ["--model_name_or_path", folder / "model", "--output_dir"]
        [port] = free_ports(1)
        arguments = [*self.arguments, folder / "plain", "--master_port", port]
        without_laststep(TRL, arguments, self.variables)
        self.plain = weights_in(folder / "plain")
        assert self.plain != weights_in(folder / "model")

    def run(self, folder, **options):
        arguments = [*self.arguments, folder / "output"]
        return run_example(TRL, folder, args=arguments, env=self.variables, **options)


def weights_in(folder):
    return hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def sft(tmp_path_factory):
    return Sft(tmp_path_factory.mktemp("sft"))


def test_trl_sft_ends_bit_for_bit(sft, tmp_path):
    run = sft.run(tmp_path, preempt_at=[2, 6], kill_at=[9])

    assert (run.counts, run.step, run.summary["differences"]) == ((4, 3, 0), 12, [])
    assert weights_in(tmp_path / "output") == sft.plain


def test_trl_without_torchrun_is_one_rank_in_each_pod(sft, tmp_path):
    command = ["trl", "sft", "--config", "examples/attach/sft.yml"]
    run = sft.run(tmp_path, command=command, spec={"workers": 2, "ranksPerWorker": 1})

    assert run.counts == (1, 0, 0)
    assert weights_in(tmp_path / "output") == sft.plain
