"""Reading: the forms that people save, broken files and limits."""

import base64
import json
import os
from pathlib import Path

import pytest
import torch

import shardwise
from multirank import run_ranks
from shardwise._deepspeed.config import ConfigError, load_config

CLEAN = {"train_batch_size": 8, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2, "reduce_bucket_size": 500}}
TEXT = json.dumps(CLEAN, indent=2)


@pytest.fixture
def load(tmp_path):
    def from_file(content):
        path = tmp_path / "ds.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, world_size=2)

    return from_file


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("8,", "8, # a comment").replace("true", "true // another").replace("500", "500 /* more */"),
        TEXT.replace("true", "true,").replace("500", "500,"),
        TEXT.replace('"', ""),
        TEXT.replace("500", "5e2"),
        repr(CLEAN),
    ],
    ids=["bom", "utf16", "crlf", "comments", "trailing-commas", "unquoted", "exponent", "python"],
)
def test_a_variant_gives_the_clean_result(load, content):
    assert load(content) == load_config(CLEAN, world_size=2)


def test_unquoted_text_and_infinity(load):
    config = load("train_batch_size: 2\nsteps_per_print: Infinity,\noptimizer: {\n type: sgd\n}")
    assert (config.optimizer.type, config.steps_per_print) == ("SGD", None)


def test_base64_in_place_of_a_path():
    assert load_config(base64.urlsafe_b64encode(TEXT.encode()).decode(), world_size=2).raw == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"train_batch_size": 8 "gradient_clipping": 2\n}', "line 2"),
        ('{\n"train_batch_size": 8,\n"wandb": {"team": us, "enabled": true\n}}', "line 3"),
        ('{\n"train_batch_size": 8,\n"fp16": {"enabled": tru}\n}', "line 3.*tru"),
        ('{\n"train_batch_size": 8,\n"note": “text”\n}', "line 3.*straight"),
        ('{\n"train_batch_size": 8,\n"gradient_clipping": ,\n}', "line 3"),
        ('{\n"train_batch_size": 8\n', "ends too early"),
        ('{"train_batch_size": 8 /* never closed', "ends too early"),
        ('{"train_batch_size": 8}\n}', "line 2.*outside"),
        (b'{\n"name": "caf\xe9"}', "line 2.*UTF-8"),
        ("train_batch_size: 8\nzero_optimization:\n  # Why\n  stage: 3\n", "line 2: 'zero_optimization'.*YAML"),
        ("train_batch_size: 8\nbetas:\n- 0.9\n", "line 2.*yaml.safe_load"),
        ("[1, 2]", "one JSON object"),
        ("\n", "is empty"),
        ('{"a": "' + "x" * 2**20 + '"}', "1 MB"),
        ("[" * 100_000, "32 levels"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_broken_file_names_the_cause(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


def test_the_depth_limit_is_exact(load):
    def nested(levels):
        return '{"train_batch_size": 2, "x": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"

    assert load(nested(32)).train_batch_size == 2
    with pytest.raises(ConfigError, match="32 levels"):
        load(nested(33))


def test_duplicates_are_reported_with_the_other_problems(load):
    with pytest.raises(ConfigError, match="2 problems") as caught:
        load('{"train_batch_size": 0, "zero_optimization": {"stage": 1, "stage": 2}}')
    assert "zero_optimization.stage: duplicate" in str(caught.value)
    assert "train_batch_size: should be greater than 0" in str(caught.value)


def test_limits_hold_for_mappings():
    loop = {}
    loop["again"] = loop
    with pytest.raises(ConfigError, match="32 levels"):
        load_config(loop, world_size=1)
    with pytest.raises(ConfigError, match="1 MB"):
        load_config({"x": ["y" * 1024] * 1024}, world_size=1)


def test_a_source_that_is_no_config(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read.*absent\.json"):
        load_config(tmp_path / "absent.json", world_size=1)
    with pytest.raises(ConfigError, match="cannot read"):
        load_config(tmp_path, world_size=1)
    with pytest.raises(ConfigError, match="dict or the path"):
        load_config(3, world_size=1)


def test_raw_is_a_plain_copy_and_nothing_is_changed_or_printed(capsys):
    def source():
        zero = {"cpu_offload": True, "stage3_max_live_parameters": "auto", "offload_param": {"nvme_path": Path("d")}}
        return {"train_batch_size": 1, "communication_data_type": torch.half, "zero_optimization": zero, "x": (1, 2)}

    given = source()
    raw = load_config(given, world_size=1).raw
    assert raw["zero_optimization"] == {**source()["zero_optimization"], "offload_param": {"nvme_path": "d"}}
    assert json.loads(json.dumps(raw)) == raw
    raw["zero_optimization"].clear()
    assert given == source()
    assert capsys.readouterr() == ("", "")


def test_tensors_become_numbers():
    params = {"lr": torch.tensor(0.5), "betas": torch.tensor([0.25, 0.75])}
    config = load_config({"train_batch_size": 1, "optimizer": {"type": "Adam", "params": params}}, world_size=1)
    assert json.dumps(config.raw["optimizer"]["params"]) == '{"lr": 0.5, "betas": [0.25, 0.75]}'


def start_from_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b'{"train_micro_batch_size_per_gpu": 3}')
    os.close(writer)
    engine = shardwise.initialize(model=torch.nn.Linear(2, 2), config=f"/dev/fd/{reader}")[0]
    return engine.train_micro_batch_size_per_gpu()


def test_initialize_reads_its_file_once():
    assert run_ranks(start_from_a_pipe, world=1) == [3]
