"""Launch the scripts in `scripts/`, and compare a case with the same script in one plain process.

A case is NAME-STAGE-OPTIONS, and the plain process runs each NAME once.
"""

import functools
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import simulated_cuda
from multirank import real_gpu

SCRIPTS = Path(__file__).resolve().parent / "scripts"
REAL = "distilbert/distilgpt2"
SHARDWISE = [sys.executable, "-m", "shardwise"]
WORLDS = {"plain": 1, "run": 2, "gpus": 1 if simulated_cuda.is_replaced() else 2, "accelerate": 2, "torchrun": 1}
UNBROKEN = {"resume": "train", "preempted": "train", "refit": "fit"}
EXACT = ("counts", "vocabulary", "steps", "tokens_before", "tokens_after")
IN_16_BITS = ("bf16", "frozen", "mixed")


def plain_name(case):
    name = case.partition("-")[0]
    return UNBROKEN.get(name, name)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def make_inputs(folder):
    torch.manual_seed(0)
    tokens = {"vocab_size": 32, "pad_token_id": 0, "eos_token_id": 1}
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**tokens, **sizes, bos_token_id=None, tie_word_embeddings=True)
    config.initializer_range = 0.2
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "llama")
    vocabulary = {"<pad>": 0, "<end>": 1, **{f"w{i}": i for i in range(2, 32)}}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = {"pad_token": "<pad>", "eos_token": "<end>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **names).save_pretrained(folder / "llama")
    config = transformers.MixtralConfig(
        **tokens, **sizes, num_key_value_heads=2, num_local_experts=4, bos_token_id=None
    )
    config.initializer_range = 0.2
    transformers.MixtralForCausalLM(config).save_pretrained(folder / "mixtral")
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "initializer_factor": 2.0}
    config = transformers.T5Config(**tokens, **sizes, dropout_rate=0.0, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder / "t5")


class Launches:
    """Each is made once, when a test first needs it, and only with the cases that were selected."""

    def __init__(self, folder, selected):
        self.folder, self.selected = folder, selected
        # What is resumed there must first be saved by two ranks.
        resumed = [case for launch, case in selected if launch == "torchrun" or case.startswith("resume")]
        selected[:0] = [("run", f"{plain_name(case)}-3") for case in resumed]
        self.broken = {}  # {launch: what it printed, if it failed before or after its cases}
        self.device_faults, self.device_kernels = [], 0
        self.outputs = functools.cache(self._launch_all)
        make_inputs(folder / "inputs")

    def result(self, launch, case, rank=0):
        output, outcomes = self.outputs(launch)[case], self._outcomes(launch, case)
        if errors := [f"{launch}, rank {i}: {found['error']}" for i, found in enumerate(outcomes) if "error" in found]:
            pytest.fail("\n".join(errors), pytrace=False)
        assert not self.broken.get(launch), f"{launch} failed outside its cases:\n{self.broken[launch]}"
        assert all(outcomes), f"{case} did not finish under {launch}:\n{output}"
        return outcomes[rank]["result"]

    def _outcomes(self, launch, case):
        """What each rank left, which is nothing if it did not get to the end of the case."""
        files = [self.folder / launch / case / f"rank{rank}.json" for rank in range(WORLDS[launch])]
        return [json.loads(file.read_text()) if file.exists() else {} for file in files]

    def _launch_all(self, launch):
        """Give {case: what its launch printed}. A case that fails ends its launch, and the rest get a new one."""
        if launch == "plain":
            left = sorted({plain_name(case) for _, case in self.selected})
        else:
            self.outputs("run" if launch == "torchrun" else "plain")
            left = list(dict.fromkeys(case for where, case in self.selected if where == launch))
        outputs = {}
        while left:
            code, output = self._launch(launch, left)
            outputs |= dict.fromkeys(left, output)
            outcomes = {case: self._outcomes(launch, case) for case in left}
            raised = [case for case in left if any("error" in found for found in outcomes[case])]
            unfinished = [case for case in left if not all(outcomes[case])]
            culprit = next(iter(raised or unfinished), None)
            if culprit is None or not (self.folder / launch / culprit).exists():
                self.broken[launch] = output if code else None
                break
            left = [case for case in unfinished if case != culprit]
            for case in left:
                shutil.rmtree(self.folder / launch / case, ignore_errors=True)
        return outputs

    def _launch(self, launch, cases):
        options = ["--inputs", self.folder / "inputs", "--output", self.folder / launch]
        if launch != "plain":
            options += ["--deepspeed", SCRIPTS / "ds_config.json", "--earlier", self.folder / "run"]
        command = [*self._command(launch), *options, "--cases", *cases]
        variables = {"HF_HUB_OFFLINE": "1", "DEEPSPEED_TIMEOUT": "1"}
        how = {"cwd": self.folder, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "timeout": 1800}
        if launch == "gpus" and not simulated_cuda.is_replaced():
            variables["USE_HUB_KERNELS"] = "0"  # On a GPU, Transformers would download machine code.
            run, faults, counts = simulated_cuda.watch(list(map(str, command)), variables, **how)
            self.device_faults += faults
            self.device_kernels += sum(of_rank["kernels"] for of_rank in counts)
        else:
            if simulated_cuda.is_replaced() and launch in ("gpus", "plain"):
                variables |= real_gpu() | {"SHARDWISE_TRANSPORT": "torch", "USE_HUB_KERNELS": "0"}
            else:
                variables |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
            run = subprocess.run(list(map(str, command)), env=os.environ | variables, text=True, check=False, **how)
        with (self.folder / f"{launch}.log").open("a") as log:
            log.write(run.stdout)
        return run.returncode, run.stdout

    def _command(self, launch):
        script, module = SCRIPTS / "train.py", [*SHARDWISE, "exec", "--", sys.executable, "-m"]
        if launch == "plain":
            return [sys.executable, script]
        if launch in ("run", "gpus"):  # The second has simulated GPUs.
            return [*SHARDWISE, "run", "--num_gpus", WORLDS[launch], script]
        if launch == "torchrun":
            return [*module, "torch.distributed.run", "--nproc-per-node=1", f"--master-port={free_port()}", script]
        flags = ["--use_deepspeed", "--zero_stage=3", "--zero3_save_16bit_model=true", "--gradient_clipping=1.0"]
        flags += ["--gradient_accumulation_steps=2", "--num_processes=2", f"--main_process_port={free_port()}"]
        return [*module, "accelerate.commands.launch", *flags, script]


def prepare(request, folder):
    """The launches for the selected tests of the requesting module."""
    mine = [item for item in request.session.items if item.module is request.module and "launches" in item.fixturenames]
    selected = [(item.callspec.params["launch"], item.callspec.params["case"]) for item in mine]
    if any(case.startswith("real") for _, case in selected):
        try:
            transformers.AutoModelForCausalLM.from_pretrained(REAL)
        except OSError:
            if os.environ.get("CI", "").lower() == "true":
                raise
            selected = [(launch, case) for launch, case in selected if not case.startswith("real")]
    return Launches(folder, selected)


def weights(folder):
    """Through `from_pretrained` where that is how a user would read them."""
    if not (folder / "config.json").exists():
        (file,) = folder.glob("*.safetensors")
        return load_file(file)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = kind.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()), report
    return model.state_dict()


def compare(launches, launch, case):
    if (launch, case) not in launches.selected:
        pytest.skip(f"{REAL} cannot be downloaded")
    name = plain_name(case)
    rough = name in IN_16_BITS
    expected = launches.result("plain", name)
    for rank in range(WORLDS[launch]):
        result = launches.result(launch, case, rank)
        assert result.keys() == expected.keys() or case.partition("-")[0] in UNBROKEN
        for key, value in result.items():
            close = (
                expected[key] if key in EXACT else pytest.approx(expected[key], rel=0.02 if rough else 1e-3, abs=1e-5)
            )
            assert value == close, f"{key} on rank {rank}"
    for kind in ("saved", "merged") if name == "lora" else ("saved",):
        ours, theirs = (weights(launches.folder / run / kind) for run in (f"{launch}/{case}", f"plain/{name}"))
        assert ours.keys() == theirs.keys()
        for key, value in ours.items():
            assert value.shape == theirs[key].shape, key
            assert torch.dist(value.float(), theirs[key].float(), torch.inf) <= (0.02 if rough else 2e-5), key
    if launch == "gpus" and not simulated_cuda.is_replaced():
        assert not launches.device_faults and launches.device_kernels
    output = launches.outputs(launch)[case]
    # Lightning's cases do not go through `import deepspeed`.
    assert output.count("The engine is Shardwise") in ((0, 1) if name in ("fit", "manual", "mixed") else (1,)), output
