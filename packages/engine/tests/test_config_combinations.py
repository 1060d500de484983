"""Keys that are each valid, but must agree or cannot work."""

import pytest
import torch

from shardwise._deepspeed.config import ConfigError, load_config


def load(**settings):
    return load_config({"train_batch_size": 4, **settings}, world_size=4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": {"type": "lbfgs"}}, "LBFGS cannot train"),
        ({"scheduler": {"type": "StepLR", "params": {"step_size": 0}}}, "step_size.*greater than 0"),
        ({"fp32_allreduce": True, "communication_data_type": "bf16"}, "keep one"),
    ],
)
def test_the_config_alone_shows_the_mistake(settings, message):
    with pytest.raises(ConfigError, match=message):
        load(**settings)


def test_two_names_of_one_dtype_agree():
    assert load(fp32_allreduce=True, communication_data_type="float32").communication_data_type is torch.float32
