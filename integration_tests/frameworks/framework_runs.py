"""Tiny inputs, real launches that reach no network, and the comparison with one plain process."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

SCRIPTS = Path(__file__).resolve().parent / "scripts"
SHARDWISE = [sys.executable, "-m", "shardwise"]
BANNER = "The engine is Shardwise"
STEPS = 4
# A large epsilon keeps Adam from blowing up rounding errors, and makes the size of a gradient matter.
TRAINING = {
    "max_steps": STEPS,
    "save_steps": STEPS // 2,
    "logging_steps": 1,
    "learning_rate": 0.01,
    "adam_epsilon": 0.001,
    "per_device_train_batch_size": 2,
    "report_to": "none",
}
QUIET = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "USE_HUB_KERNELS": "0",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def first_on(search_path, folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(search_path)]))


def launch(command, folder, **variables):
    """Run a command to its end, with `folder` as its home, and give what it printed."""
    own = {"HOME": folder, "HF_HOME": folder / "cache", "MASTER_PORT": free_port()}
    environment = os.environ | QUIET | {name: str(value) for name, value in (own | variables).items()}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    log = folder / f"launch{len(list(folder.glob('launch*.log')))}.log"
    with log.open("w") as file:
        how = {"cwd": folder, "env": environment, "stdout": file, "stderr": file, "start_new_session": True}
        process = subprocess.Popen(list(map(str, command)), **how)
    try:
        code = process.wait(timeout=900)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
    output = log.read_text()
    if code:
        pytest.fail(f"Exit status {code}, see {log}:\n{output[-8000:]}", pytrace=False)
    return output


def ds_config(folder, stage):
    """The config that frameworks ship, but for the threshold, which would keep a tiny model whole."""
    zero = {"stage": stage, "reduce_bucket_size": "auto"}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = dict.fromkeys((*automatic, "gradient_clipping"), "auto")
    config |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}, "zero_optimization": zero}
    (file := folder / f"stage{stage}.json").write_text(json.dumps(config))
    return str(file)


def save_tokenizer(folder):
    import tokenizers
    import transformers

    vocabulary = {"<pad>": 0, "<end>": 1, "<unk>": 2, **{f"w{i}": i for i in range(3, 32)}}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **names).save_pretrained(folder)


def save_llama(folder):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": 32, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    no_dropout = {"summary_dropout_prob": 0.0}  # In the value head that TRL adds.
    config = transformers.LlamaConfig(**sizes, **tokens, **no_dropout, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    save_tokenizer(folder)


def save_bert(folder, kind="BertModel", **options):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**sizes, **no_dropout, **options, vocab_size=32, initializer_range=0.2)
    getattr(transformers, kind)(config).save_pretrained(folder)
    save_tokenizer(folder)


def texts(*columns, count=16):
    """Rows of texts of one length, so that every way to average a batch gives the same."""
    draw = random.Random(0)
    return [{name: " ".join(f"w{draw.randrange(3, 32)}" for _ in range(4)) for name in columns} for _ in range(count)]


def logged(folder, key):
    """What a Trainer had logged under `key` by its last checkpoint."""
    state = json.loads((folder / f"checkpoint-{STEPS}" / "trainer_state.json").read_text())
    return [float(entry[key]) for entry in state["log_history"] if key in entry]


def weights(folder):
    files = sorted(folder.glob("*.safetensors"))
    assert files, f"{folder} holds no weights"
    return {f"{file.name}: {_modern(key)}": value for file in files for key, value in load_file(file).items()}


def _modern(key):
    """Transformers saves a model that it loaded at stage 3 under old names, and reads both."""
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=3e-5)


def assert_same_run(ours, theirs):
    """Two output folders of a Trainer have the same losses and gradient norms, and the same last checkpoint."""
    for key in ("loss", "grad_norm"):
        assert len(logged(theirs, key)) == STEPS
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=1e-3, abs=2e-4), key
    assert_same_weights(ours / f"checkpoint-{STEPS}", theirs / f"checkpoint-{STEPS}")
