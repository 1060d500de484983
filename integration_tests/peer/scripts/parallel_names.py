"""DeepSpeed's mixture-of-experts layer, its distributed attention and its tiles."""

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.moe import sharded_moe, utils
from deepspeed.moe.layer import MoE
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP, sequence_tiled_compute
from deepspeed.sequence.layer import DistributedAttention
from deepspeed.utils import groups
from torch import nn

WIDTH = 6
ROUTINGS = (
    {},
    {"use_rts": False, "capacity_factor": 0.6, "eval_capacity_factor": 2.0, "min_capacity": 0},
    {"noisy_gate_policy": "RSample", "use_residual": True, "min_capacity": 1},
    {"noisy_gate_policy": "Jitter", "drop_tokens": False},
    {"k": 2, "capacity_factor": 0.7},
    {"k": 2, "top2_2nd_expert_sampling": False, "drop_tokens": False},
    {"k": 3, "capacity_factor": 0.8},
    {"k": 3, "drop_tokens": False},
)


def make_layer(**options):
    torch.manual_seed(0)
    expert = nn.Sequential(nn.Linear(WIDTH, 5), nn.Dropout(0.1), nn.Tanh(), nn.Linear(5, WIDTH))
    layer = MoE(WIDTH, expert, num_experts=4, **options)
    torch.manual_seed(1 + dist.get_rank())
    for param in layer.deepspeed_moe.experts.parameters():
        param.data.normal_()
    return layer


def case_outputs_and_gradients():
    found = []
    for options in ROUTINGS:
        for ep_size in (1, 2):
            layer = make_layer(ep_size=ep_size, **options)
            layer.set_deepspeed_parallelism()
            x = torch.randn(2, 9, WIDTH, requires_grad=True)
            output, loss, counts = layer(x)
            (output.sin().sum() + loss).backward()
            gradients = {name: param.grad for name, param in layer.named_parameters()}
            found.append([output, loss, counts, x.grad, gradients, layer.eval()(x)])
    return found, make_layer()(x, torch.arange(18) % 3 > 0)


def case_training():
    found = []
    for stage, ep_size in ((0, 2), (1, 1), (2, 2)):
        layer = make_layer(ep_size=ep_size, k=2, use_residual=True)
        params = utils.split_params_into_different_moe_groups_for_optimizer(
            {"params": list(layer.parameters()), "name": "all"}
        )
        optimizer = torch.optim.AdamW(params, lr=0.02, eps=0.05)
        config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0, "zero_optimization": {"stage": stage}}
        engine = deepspeed.initialize(model=layer, optimizer=optimizer, config=config)[0]
        for _ in range(3):
            output, loss, _ = engine(torch.randn(2, 9, WIDTH))
            engine.backward(output.square().mean() + loss)
            engine.step()
        found.append({name: value.clone() for name, value in layer.state_dict().items()})
    return found, utils.has_moe_layers(layer), [(group["name"], utils.is_moe_param_group(group)) for group in params]


def case_groups():
    make_layer(ep_size=2).set_deepspeed_parallelism()
    name = groups._get_max_expert_size_name()
    kinds = [f"_get_expert{data}_parallel_" for data in ("", "_data")]
    numbers = [getattr(groups, kind + what)(name) for kind in kinds for what in ("rank", "world_size")]
    ranks = [dist.get_process_group_ranks(getattr(groups, kind + "group")(name)) for kind in kinds]
    return name, numbers, ranks, groups._get_expert_model_parallel_world_size()


def case_gating_functions():
    torch.manual_seed(dist.get_rank())
    logits, found = torch.randn(50, 5), []
    for options in ({}, {"drop_tokens": False, "ep_group": dist.group.WORLD}, {"sparse_routes": True}):
        found.append(list(sharded_moe.top1gating(logits[:, :1], 1.1, 0, **options)))
        found.append(list(sharded_moe.top1gating(logits, 0.9, 2, **options)))
        found.append(list(sharded_moe.top2gating(logits.clone(), 0.9, 2, **options)))
        found += [
            list(sharded_moe.topkgating(logits, 3, 0.9, 2, drop_policy=p, **options)) for p in ("probs", "position")
        ]
    return found


def case_distributed_attention():
    torch.manual_seed(dist.get_rank())
    found = []
    for batch_dim, heads, key_heads in ((0, 4, 2), (1, 4, 4), (0, 3, 3), (1, 6, 3)):

        def attend(query, key, value, scale, batch_dim=batch_dim):
            inputs = (x.movedim(1 - batch_dim, 2) for x in (query, key, value))
            output = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=scale, enable_gqa=True)
            return output.movedim(2, 1 - batch_dim)

        shape = (5, 3) if batch_dim else (3, 5)
        inputs = [torch.randn(*shape, count, 6, requires_grad=True) for count in (heads, key_heads, key_heads)]
        angles = torch.randn(10, 1, 1, 4).transpose(0, batch_dim)
        attention = DistributedAttention(attend, dist.group.WORLD, 2, 1 - batch_dim, validate_shards=True)
        output = attention(*inputs, batch_dim, (angles.cos(), angles.sin()), scale=0.3)
        output.sin().sum().backward()
        found.append([output, *(x.grad for x in inputs)])
    return found


def case_tiles():
    """Five tokens in four tiles leave the last one empty."""
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH))
    params = list(mlp.parameters())

    def by_keywords(x, dimension, reduction):
        def of_tile(x, factor):
            return mlp(x) * factor if reduction is None else (mlp(x) * factor).sum()

        return sequence_tiled_compute(
            of_tile, x.shape[1], 4, {"x": x}, {"factor": 2}, "x", params, dimension, reduction
        )

    def loss(x, mask, reduction):
        def of_tile(module, x, y, mask=1):
            return (F.cross_entropy(module(x), y, reduction="none") * mask).sum()

        return TiledFusedLogitsLoss.apply(of_tile, mlp, x, x.argmax(-1), mask, 2, params, reduction)

    calls = (
        lambda x: TiledMLP.apply(nn.Sequential.forward, mlp, x, 2, params),
        lambda x: TiledMLP.apply(nn.Sequential.forward, mlp, x[0], 2, params),
        lambda x: by_keywords(x, 1, None),
        lambda x: by_keywords(x, 0, "sum"),
        lambda x: by_keywords(x, 0, "mean"),
        lambda x: loss(x, None, "mean"),
        lambda x: loss(x, x[..., 0] > 0, "sum"),
    )
    found = []
    for call in calls:
        for shape in ((1, 5), (2, 5), (2, 8)):
            x = torch.randn(*shape, WIDTH, requires_grad=True)
            output = call(x)
            (output * 1).sum().backward()
            found.append([output, x.grad, [param.grad for param in params]])
            mlp.zero_grad()
    return found
