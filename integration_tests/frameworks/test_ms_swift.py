"""`swift sft` and `swift rlhf` on two ranks, against the same command in one plain process."""

import json

import framework_runs as runs
import pytest

LORA = {"tuner_type": "lora", "lora_rank": 4, "lora_dropout": 0}
RECIPES = {
    "sft": ("sft", {"tuner_type": "full", "dataset": "answers.jsonl"}),
    "lora": ("sft", {"dataset": "answers.jsonl", **LORA}),
    "dpo": ("rlhf", {"rlhf_type": "dpo", "tuner_type": "full", "dataset": "preferences.jsonl"}),
}
COMMON = {
    "model": "llama",
    "model_type": "llama",
    "template": "default",
    "torch_dtype": "float32",
    "bf16": False,
    "fp16": False,
    "add_version": False,
    "dataloader_num_workers": 0,
    "check_model": False,  # It would ask ModelScope's hub for a newer one.
    "use_hf": True,  # This hub has an offline mode.
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swift")
    runs.save_llama(folder / "llama")
    for name, more in {"answers": (), "preferences": ("rejected_response",)}.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, runs.texts("query", "response", *more))))
    return folder


def command(name, output, **more):
    subcommand, own = RECIPES[name]
    options = runs.TRAINING | COMMON | own | {"output_dir": output} | more
    return ["swift", subcommand, *(word for key, value in options.items() for word in (f"--{key}", value))]


def train(folder, name, output, **more):
    """Under its own config for stage 3, whose threshold is low enough to shard even these matrices."""
    sharded = command(name, output, deepspeed="zero3", gradient_accumulation_steps=1, **more)
    sharded = [*runs.SHARDWISE, "exec", "--", *sharded, "--ddp_backend", "gloo"]
    assert runs.BANNER in runs.launch(sharded, folder, NPROC_PER_NODE=2, USE_HF=1)
    if not (folder / f"plain-{name}").exists():
        runs.launch(command(name, f"plain-{name}", gradient_accumulation_steps=2), folder, USE_HF=1)
    runs.assert_same_run(folder / output, folder / f"plain-{name}")


def test_full_sft_and_its_resume(folder):
    train(folder, "sft", "sft")
    train(folder, "sft", "resumed", resume_from_checkpoint="sft/checkpoint-2")
    assert not (folder / "resumed" / "checkpoint-2").exists()


@pytest.mark.parametrize("name", ["lora", "dpo"])
def test_at_stage_3(folder, name):
    train(folder, name, name)
