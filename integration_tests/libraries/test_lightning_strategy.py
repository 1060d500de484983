"""What the Lightning strategy refuses. test_libraries.py trains with it."""

import lightning
import pytest

from shardwise import ConfigError
from shardwise.lightning import ShardwiseStrategy


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"config": {}, "stage": 1}, "not both"),
        ({"stage": 4}, "stage"),
        ({"config": {"gradient_accumulation_steps": 2}}, "use accumulate_grad_batches"),
    ],
)
def test_bad_arguments(arguments, said):
    with pytest.raises(ConfigError, match=said):
        ShardwiseStrategy(**arguments)


@pytest.mark.parametrize(
    ("config", "settings", "said"),
    [
        ({"bf16": {"enabled": True}}, {}, "bf16.enabled contradicts"),
        ({"bfloat16": {"enabled": True}}, {}, "bf16.enabled contradicts"),
        ({"fp16": {"enabled": False}}, {"precision": "16-true"}, "fp16.enabled contradicts"),
        ({"gradient_clipping": 2.0}, {"gradient_clip_val": 1.0}, "differs from gradient_clip_val"),
    ],
)
def test_a_config_that_contradicts_the_trainer(config, settings, said, tmp_path):
    strategy = ShardwiseStrategy(config)
    trainer = lightning.Trainer(accelerator="cpu", strategy=strategy, default_root_dir=tmp_path, **settings)
    strategy.connect(module := lightning.LightningModule())
    module.trainer = trainer
    with pytest.raises(ConfigError, match=said), strategy.model_sharded_context():
        pass
