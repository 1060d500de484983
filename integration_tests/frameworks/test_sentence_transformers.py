"""A script for sentence-transformers on two ranks, against the same script in one plain process."""

import json
import sys

import framework_runs as runs
import pytest

SCRIPT = runs.SCRIPTS / "with_sentence_transformers.py"
# Each is (recipe, stage, the run that it resumes).
RUNS = {
    "ranking-3": ("ranking", 3, None),
    "ranking-2": ("ranking", 2, None),
    "resumed-3": ("ranking", 3, "ranking-2"),
    "cached-2": ("cached", 2, None),
    "cached-3": ("cached", 3, None),
    "reranker-3": ("reranker", 3, None),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentence_transformers")
    runs.save_bert(folder / "bert")
    runs.save_bert(folder / "reranker", "BertForSequenceClassification", num_labels=1)
    (folder / "pairs.json").write_text(json.dumps(runs.texts("anchor", "positive")))
    plain, sharded = {}, []
    for name, (recipe, stage, earlier) in RUNS.items():
        plain[recipe] = runs.TRAINING | {"output_dir": f"plain-{recipe}", "gradient_accumulation_steps": 2}
        options = {"output_dir": name, "deepspeed": runs.ds_config(folder, stage)}
        if earlier:
            options["resume_from_checkpoint"] = f"{earlier}/checkpoint-2"
        sharded.append((recipe, runs.TRAINING | options))
    runs.launch([sys.executable, SCRIPT, json.dumps(list(plain.items()))], folder)
    assert runs.BANNER in runs.launch([*runs.SHARDWISE, "run", "--num_gpus=2", SCRIPT, json.dumps(sharded)], folder)
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_like_one_plain_process(folder, name):
    recipe, _, earlier = RUNS[name]
    runs.assert_same_run(folder / name, folder / f"plain-{recipe}")
    runs.assert_same_weights(folder / name, folder / f"plain-{recipe}")
    assert (folder / name / "checkpoint-2").exists() == (earlier is None)
