"""What the tests on the simulated device share: a small language model, and its training in plain PyTorch."""

import functools

import torch
import torch.distributed as dist
from torch import nn

import shardwise
from shardwise.utils import safe_get_full_fp32_param

ADAM = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.01}
PINNED = {"device": "cpu", "pin_memory": True}
PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 6}},
}
# Of the weights' error, as a part of how far plain PyTorch moved them.
TOLERANCES = {"fp32": 1e-4, "bf16": 0.06, "fp16": 0.02}
STEPS, MICRO_BATCHES, CLIP, VOCABULARY, WIDTH = 3, 2, 1.0, 50, 32


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    """With tied weights. `call(layer, x)` runs a layer, and the result is the loss."""

    def __init__(self, layer=Layer, call=nn.Module.__call__):
        super().__init__()
        self.call = call
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(layer() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.table.weight = self.head.weight

    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = self.call(layer, x)
        return nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), ids.roll(1, 1).flatten())


def build(make=Model):
    torch.manual_seed(0)
    return make()


def batch(index, rank):
    return torch.randint(VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(100 * index + rank))


def config(stage, zero=None, **settings):
    """Small weights stay whole, and the limits give several buckets and a prefetch."""
    limits = {
        "stage3_param_persistence_threshold": 100,
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": 2000,
        "reduce_bucket_size": 4500,
    }
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": CLIP,
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": {"stage": stage, **limits, **(zero or {})},
        **settings,
    }


def start(settings, model=None, optimizer=None):
    if optimizer is not None:
        settings = {key: value for key, value in settings.items() if key != "optimizer"}
    return shardwise.initialize(model=model or build(), config=settings, optimizer=optimizer)[0]


def train(engine, steps=range(STEPS), backward=None):
    for index in range(steps.start * MICRO_BATCHES, steps.stop * MICRO_BATCHES):
        (backward or engine.backward)(engine(batch(index, dist.get_rank()).to(engine.device)))
        engine.step()
    return engine


def masters(engine):
    return torch.cat([safe_get_full_fp32_param(p).cpu().flatten() for p in engine.module.parameters()])


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


@functools.cache
def plain_weights(make=Model, steps=STEPS):
    """Before and after plain PyTorch has done the work of every rank, on the CPU."""
    model, world = build(make), dist.get_world_size()
    before, optimizer = flat(model), torch.optim.AdamW(model.parameters(), **ADAM)
    for step in range(steps):
        for index in range(step * MICRO_BATCHES, (step + 1) * MICRO_BATCHES):
            for rank in range(world):
                (model(batch(index, rank)) / (MICRO_BATCHES * world)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
    return before, flat(model)


def assert_follows_plain_pytorch(engine, precision="fp32", make=Model):
    assert engine.device == torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
    assert engine.skipped_steps == 0
    before, expected = plain_weights(make, engine.global_steps)
    error = (torch.dist(masters(engine), expected) / torch.dist(before, expected)).item()
    assert error < TOLERANCES[precision]
    engine.destroy()
