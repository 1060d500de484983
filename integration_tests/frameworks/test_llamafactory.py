"""`llamafactory-cli train` on two ranks, against the same recipe in one plain process."""

import json
import sys

import framework_runs as runs
import pytest

LORA = {"finetuning_type": "lora", "lora_rank": 4, "lora_target": "all"}
RECIPES = {
    "sft": {"stage": "sft", "finetuning_type": "full", "dataset": "answers"},
    "lora": {"stage": "sft", "dataset": "answers", **LORA},
    "dpo": {"stage": "dpo", "finetuning_type": "full", "dataset": "preferences"},
    "reward": {"stage": "rm", "dataset": "preferences", **LORA},
}
PLAIN = "import json, sys; from llamafactory.train.tuner import run_exp\nfor a in sys.argv[1:]: run_exp(json.loads(a))"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llamafactory")
    runs.save_llama(folder / "llama")
    (folder / "answers.json").write_text(json.dumps(runs.texts("instruction", "input", "output")))
    (folder / "preferences.json").write_text(json.dumps(runs.texts("instruction", "input", "chosen", "rejected")))
    ranked = {"ranking": True, "columns": {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"}}
    sets = {"answers": {"file_name": "answers.json"}, "preferences": {"file_name": "preferences.json", **ranked}}
    (folder / "dataset_info.json").write_text(json.dumps(sets))
    # It imports torchaudio for audio data alone, and PyPI's build does not load beside a torch without CUDA.
    (folder / "path").mkdir()
    (folder / "path" / "torchaudio.py").touch()
    # The sessions' shared torch has no commands of its own.
    (folder / "path" / "torchrun").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m torch.distributed.run "$@"\n')
    (folder / "path" / "torchrun").chmod(0o755)
    plain = [json.dumps(recipe(name, f"plain-{name}", gradient_accumulation_steps=2)) for name in RECIPES]
    launch([sys.executable, "-c", PLAIN, *plain], folder)
    return folder


def recipe(name, output, **more):
    common = {"model_name_or_path": "llama", "dataset_dir": ".", "template": "default", "do_train": True}
    return runs.TRAINING | common | RECIPES[name] | {"output_dir": output} | more


def launch(command, folder, **variables):
    paths = {name: runs.first_on(name, folder / "path") for name in ("PATH", "PYTHONPATH")}
    return runs.launch(command, folder, **paths, **variables)


def train(folder, name, stage, output, **more):
    file = folder / f"{output}.yaml"  # JSON is YAML.
    file.write_text(json.dumps(recipe(name, output, deepspeed=runs.ds_config(folder, stage), **more)))
    command = [*runs.SHARDWISE, "exec", "--", "llamafactory-cli", "train", file]
    assert runs.BANNER in launch(command, folder, FORCE_TORCHRUN=1, NPROC_PER_NODE=2)
    runs.assert_same_run(folder / output, folder / f"plain-{name}")
    runs.assert_same_weights(folder / output, folder / f"plain-{name}")


def test_full_sft_and_its_resume_at_another_stage(folder):
    train(folder, "sft", 3, "sft")
    train(folder, "sft", 2, "resumed", resume_from_checkpoint="sft/checkpoint-2")
    assert not (folder / "resumed" / "checkpoint-2").exists()


def test_lora_and_its_resume(folder):
    train(folder, "lora", 3, "lora")
    train(folder, "lora", 3, "lora-resumed", resume_from_checkpoint="lora/checkpoint-2")
    assert not (folder / "lora-resumed" / "checkpoint-2").exists()


@pytest.mark.parametrize("name", ["dpo", "reward"])
def test_preferences(folder, name):
    train(folder, name, 3, name)
