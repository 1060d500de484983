"""`BF16_Optimizer` and `FP16_Optimizer`, built alone and by `initialize`."""

import copy
import math
from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from torch import nn

TOLERANCE = {"case_bf16_alone": 1e-4, "case_bf16_from_initialize": 1e-4, "case_fp16_alone": 1e-4}
ADAM = {"lr": 0.02, "eps": 0.05}


def make_model(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).to(dtype)


def loss_of(model, index, rank=None):
    seed = 10 * index + (dist.get_rank() if rank is None else rank)
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(seed)).to(next(model.parameters()).dtype)
    return (model(x) - x).float().square().mean()


def alone(immediate=False, **arguments):
    model = make_model()
    names = {param: name for name, param in model.named_parameters()}
    section = SimpleNamespace(enabled=True, immediate_grad_update=immediate)
    inner = torch.optim.AdamW(model.parameters(), **ADAM)
    group = dist.group.WORLD
    return model, BF16_Optimizer(
        inner, names, section, dp_process_group=group, grad_acc_dtype=torch.float32, **arguments
    )


def one_step(model, optimizer, step):
    seen = []
    for index in (2 * step, 2 * step + 1):
        optimizer.clear_lp_grads()
        loss_of(model, index).backward()
        optimizer.update_hp_grads()
        seen.append([copy.deepcopy(param.grad) for param in model.parameters()])
    for flat in optimizer.get_grads_for_reduction()[0]:
        dist.all_reduce(flat.div_(2))
    seen.append(copy.deepcopy(optimizer.get_grads_for_norm()))
    optimizer.step()
    return seen, float(optimizer._global_grad_norm)


def masters(model, key=None):
    return [param.get_full_hp_param(key) for param in model.parameters()]


def case_bf16_alone():
    found = {}
    for immediate, order in ((False, 2), (True, math.inf)):
        model, optimizer = alone(immediate, clip_grad=0.1, norm_type=order)
        found[immediate] = [one_step(model, optimizer, 0), masters(model), masters(model, "exp_avg")]
        found[immediate] += [optimizer.clip_grad, float(optimizer.norm_type), list(map(len, optimizer.bf16_groups))]
        optimizer.destroy()
    return found


def case_masters_and_weights():
    model, optimizer = alone()
    weight, found = model[0].weight, []
    weight.set_full_hp_param(torch.linspace(0, 1, 128).view(16, 8))
    optimizer.fp32_groups_flat_partition[0].data.mul_(3)
    model[2].weight.data.zero_()
    optimizer.update_lp_params()
    found += [masters(model), copy.deepcopy(dict(model.state_dict()))]
    saved = [None, None]
    dist.all_gather_object(saved, optimizer.state_dict())
    optimizer.refresh_fp32_params()
    found.append(masters(model))
    optimizer.load_state_dict(saved, load_optimizer_states=False, load_from_fp32_weights=True)
    found.append(masters(model))
    optimizer.load_state_dict(saved, None, False)
    return [*found, masters(model)]


def case_bf16_from_initialize():
    found = {}
    for immediate in (False, True):
        model = make_model()
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 0.1,
            "bf16": {"enabled": True, "immediate_grad_update": immediate},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "zero_optimization": {"stage": 1},
        }
        client = torch.optim.AdamW(model.parameters(), **ADAM)
        engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=client, config=config)
        found[immediate] = seen = [isinstance(optimizer, BF16_Optimizer), optimizer.immediate_grad_update]
        engine.backward(loss_of(engine, 0))
        engine.step()
        engine.zero_grad()
        engine.backward(loss_of(engine, 1))
        seen += [copy.deepcopy(model[0].weight.grad), model[0].weight.get_full_hp_grad()]
        seen.append(copy.deepcopy(optimizer.get_grads_for_norm(for_clipping=True)))
        model[2].bias.set_full_hp_grad(torch.full((8,), 0.01))
        seen.append(model[2].bias.get_full_hp_grad())
        engine.step()
        seen.append([param.get_full_hp_param("exp_avg").shape for param in model.parameters()])
    return found


def case_fp16_alone():
    model = make_model(torch.float16)
    inner = torch.optim.SGD(model.parameters(), lr=0.5)  # DeepSpeed steps it once at the start, which Adam would count.
    scaling = {"init_scale": 256, "scale_window": 100, "min_scale": 1}
    optimizer = FP16_Optimizer(inner, dynamic_loss_scale=True, dynamic_loss_args=scaling, clip_grad=0.1)
    found = []
    for factor in (math.inf, 1):
        optimizer.backward(loss_of(model, 0, rank=0) * factor)
        found.append((bool(optimizer.step()), float(optimizer.loss_scale)))
    return found, optimizer.get_lr(), optimizer.fp32_groups_flat[0].detach()
