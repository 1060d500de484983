"""DeepSpeed's names for offloaded state and stage 3 parameters."""

import math

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime import utils
from deepspeed.runtime.zero import offload_states
from torch import nn


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def at_stage_3():
    model = make_model()
    zero = {"stage": 3, "stage3_param_persistence_threshold": 8}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), eps=0.05), config=config)[
        0
    ]


def case_a_plain_optimizer():
    model, found = make_model(), []
    optimizer = torch.optim.Adam(model.parameters())
    for module, name in ((offload_states, "adam"), (utils, "adam"), (offload_states, "optimizer")):
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        getattr(module, f"offload_{name}_states")(optimizer, "cpu")
        found.append(optimizer.state[model[0].weight]["exp_avg"].clone())
        getattr(module, f"reload_{name}_states")(optimizer, "cpu")
    return found, dict(model.state_dict())


def case_an_engines_optimizer():
    engine = at_stage_3()
    optimizer, weight, found = engine.optimizer, engine.module[0].weight, []
    for _ in range(2):
        engine.backward(engine(torch.ones(8) + dist.get_rank()).sum())
        optimizer.check_overflow()
        found.append(bool(optimizer.overflow))
        engine.step()
        offload_states.offload_adam_states(optimizer.optimizer, "cpu")
        found += [str(optimizer.get_hp_param_device(weight, key)) for key in (None, "exp_avg")]
        offload_states.reload_adam_states(optimizer.optimizer, "cpu")
    found.append(deepspeed.utils.safe_get_full_fp32_param(weight))
    engine.backward(engine(torch.ones(8)).sum() * (math.inf if dist.get_rank() else 1))
    optimizer.check_overflow()
    return found, bool(optimizer.overflow)


def case_stage_3_parameters():
    layer = at_stage_3().module[0]

    def summary():
        return {key: value for key, value in layer.weight.ds_summary().items() if key not in ("id", "ds_tensor.shape")}

    found = [layer.weight.ds_persist, layer.bias.ds_persist, summary()]
    layer.weight.all_gather()
    found += [summary(), layer.weight.detach().clone()]
    layer.weight.data.mul_(2)
    layer.weight.partition(has_been_updated=True)
    found.append(summary())
    total = layer.weight.ds_tensor.sum()
    dist.all_reduce(total)
    with deepspeed.zero.GatheredParameters(layer.weight):
        return [*found, total, layer.weight.detach().clone()]
