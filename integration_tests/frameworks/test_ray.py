"""Ray Train on a local cluster, redirected as the manual says, against one plain process."""

import json
import re
import subprocess
import sys
from pathlib import Path

import framework_runs as runs
import pytest
import torch
import transformers

from shardwise.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

PAGE = Path(__file__).resolve().parents[2] / "docs" / "libraries.md"
ADAM = {"lr": 0.01, "eps": 0.001, "weight_decay": 0.1}
LOOP = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "AdamW", "params": ADAM},
    "gradient_clipping": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
# Ray's ports take jobs from anyone, so it gets a network of its own that has only loopback.
ISOLATED = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": 0,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # On Linux too, it means loopback, and no search for an outward address.
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if subprocess.run(["env", *ISOLATED, "true"], check=False).returncode:
        pytest.skip("Ray is kept in a network namespace, which needs unshare and ip, and the right to use them")
    folder = tmp_path_factory.mktemp("ray")
    # Without this file Ray asks the clouds' metadata servers where it is, even with usage statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    runs.save_llama(folder / "llama")
    torch.save(torch.randint(3, 32, (4 * runs.STEPS, 8)), folder / "tokens.pt")
    (start,) = re.findall(r"^## Ray Train\n.*?^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    (folder / "job.py").write_text(start + (runs.SCRIPTS / "with_ray.py").read_text())
    options = {"loop": LOOP, "trainer": runs.TRAINING | {"deepspeed": runs.ds_config(folder, 3)}}
    job = [sys.executable, "job.py", json.dumps(options)]
    output = runs.launch([*ISOLATED, sys.executable, runs.SCRIPTS / "ray_cluster.py", *job], folder, **OFFLINE)
    assert runs.BANNER in output and "a planned failure" in output
    return folder


def test_a_loop_that_saves_to_a_folder_for_each_worker(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama")
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for tokens in torch.load(folder / "tokens.pt").split(4):
        model(input_ids=tokens, labels=tokens).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        optimizer.step()
        optimizer.zero_grad()
    saved = get_fp32_state_dict_from_zero_checkpoint(folder / "own_loop")
    torch.testing.assert_close(dict(saved), dict(model.state_dict()), rtol=0, atol=3e-5)


def test_trainer(folder):
    args = transformers.TrainingArguments(folder / "plain", **runs.TRAINING, gradient_accumulation_steps=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama")
    rows = [{"input_ids": row, "labels": row} for row in torch.load(folder / "tokens.pt")]
    transformers.Trainer(model, args, train_dataset=rows).train()
    runs.assert_same_run(folder / "trainer", folder / "plain")
    runs.assert_same_weights(folder / "with_trainer" / "checkpoint", folder / "plain" / f"checkpoint-{runs.STEPS}")
