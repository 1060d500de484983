"""Models that compute on CUDA streams of their own, in ways that are right in plain PyTorch."""

import contextlib
import functools

import torch
from device_runs import (
    ADAM,
    PINNED,
    WIDTH,
    Model,
    assert_follows_plain_pytorch,
    batch,
    build,
    config,
    masters,
    start,
    train,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise_offload import OffloadActivations
from together import STAGES, Together

ranks = Together([("cuda", 2)])


@functools.cache
def side_stream():
    return torch.cuda.Stream()


def fork(x):
    if x.is_cuda:
        side_stream().wait_stream(torch.cuda.current_stream())
        x.record_stream(side_stream())


def aside(x):
    return torch.cuda.stream(side_stream()) if x.is_cuda else contextlib.nullcontext()


def join(y):
    if y.is_cuda:
        torch.cuda.current_stream().wait_stream(side_stream())
        y.record_stream(torch.cuda.current_stream())
    return y


class SideBranchFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        fork(x)
        with aside(x):
            y = self.right(x).tanh()
        return x + self.left(x).tanh() * join(y)


class SideBranchLast(SideBranchFirst):
    """Both streams use one module, and the second has forked before the first gathers it."""

    def forward(self, x):
        fork(x)
        z = self.left(self.right(x)).tanh()
        with aside(x):
            y = self.left(x).tanh()
        return x + z * join(y)


class ReadsWeightsAside(SideBranchFirst):
    def forward(self, x):
        fork(x)
        z = self.left(x).tanh()
        with aside(x):
            y = (x @ self.left.weight @ self.right.weight + self.right.bias).tanh()
        return x + z * join(y)


class EditsAside(SideBranchFirst):
    def forward(self, x):
        fork(x)
        with aside(x):
            with torch.no_grad():
                self.right.weight.clamp_(-0.15, 0.15)
            y = self.right(x).tanh()
        return x + self.left(x).tanh() * join(y)


def layer_aside(layer, x):
    fork(x)
    with aside(x):
        y = layer(x)
    return join(y)


class ForksOnce(Model):
    """Its side stream has forked before any layer's weights are gathered."""

    def __init__(self):
        super().__init__(AddsAside)

    def forward(self, ids):
        x = self.table(ids)
        fork(x)
        total = sum(layer(x) for layer in self.layers)
        return nn.functional.cross_entropy(self.head(total).flatten(0, 1), ids.flatten())


class ForksOnceRecomputed(ForksOnce):
    def forward(self, ids):
        return checkpoint(super().forward, ids, use_reentrant=False)


class AddsAside(SideBranchFirst):
    def forward(self, x):
        with aside(x):
            y = nn.functional.linear(x, self.left.weight) + self.right(x)
        return join(y).tanh() + self.left.bias


MODELS = {
    **{layer.__name__: functools.partial(Model, layer) for layer in (SideBranchFirst, SideBranchLast)},
    **{layer.__name__: functools.partial(Model, layer) for layer in (ReadsWeightsAside, EditsAside)},
    "ForksOnce": ForksOnce,
    "ForksOnceRecomputed": ForksOnceRecomputed,
    "WholeLayers": functools.partial(Model, call=layer_aside),
    "Recomputed": functools.partial(Model, SideBranchFirst, functools.partial(checkpoint, use_reentrant=False)),
}
LAYOUTS = {
    **{f"stage{stage}": config(stage, {"reduce_bucket_size": 2200}) for stage in STAGES},
    "one_bucket": config(2, {"reduce_bucket_size": 1e9}),
    "split_layers": config(3, {"stage3_max_live_parameters": 2200}),
    "weights_kept": config(3, {"stage3_max_reuse_distance": 1e9}),
    "offloaded": config(3, {"offload_optimizer": PINNED, "offload_param": PINNED}),
}


@ranks.case(model=MODELS)
def is_right_in_plain_pytorch(model):
    model = build(MODELS[model]).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for index in range(3):
        model(batch(index, 0).cuda()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert all(param.isfinite().all() for param in model.parameters())


@ranks.case(model=MODELS, layout=LAYOUTS)
def has_no_race(model, layout):
    engine = train(start(LAYOUTS[layout], build(MODELS[model])), range(2))
    assert_follows_plain_pytorch(engine, make=MODELS[model])


@ranks.case(model=("SideBranchFirst", "WholeLayers"), stage=(0, 2, 3))
def has_no_race_under_a_bare_backward(model, stage):
    engine = train(start(config(stage), build(MODELS[model])), range(2), torch.Tensor.backward)
    assert_follows_plain_pytorch(engine, make=MODELS[model])


@ranks.case(model=MODELS)
def has_no_race_in_evaluation(model):
    engine, plain = train(start(config(3), build(MODELS[model])), range(1)), build(MODELS[model])
    nn.utils.vector_to_parameters(masters(engine), plain.parameters())
    with torch.no_grad():
        torch.testing.assert_close(engine(batch(9, 0).cuda()).cpu(), plain(batch(9, 0)))


@contextlib.contextmanager
def set_stream(set_current, stream):
    before = torch.cuda.current_stream()
    set_current(stream)
    yield
    set_current(before)


SWITCHES = {
    "cuda.stream": (torch.cuda.Stream, torch.cuda.stream),
    "with": (torch.cuda.Stream, lambda stream: stream),
    "accelerator": (torch.cuda.Stream, functools.partial(set_stream, torch.accelerator.set_stream)),
    "bare": (lambda: torch.Stream("cuda"), lambda stream: stream),
}


@ranks.case(switch=SWITCHES)
def a_stream_may_read_weights_where_no_module_and_no_saved_tensor_shows_it(switch):
    make_stream, switch_to = SWITCHES[switch]
    stream = make_stream()

    class Shifts(nn.Linear):
        def forward(self, x):
            with switch_to(stream):
                return x + self.weight[0] + self.bias

    class Around(nn.Module):
        """Forks before the first layer, and joins after the last."""

        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Shifts(WIDTH, WIDTH) for _ in range(4))

        def forward(self, x):
            stream.wait_stream(torch.accelerator.current_stream())
            for layer in self.layers:
                x = layer(x)
            torch.accelerator.current_stream().wait_stream(stream)
            return x

    x = torch.ones(WIDTH).cuda()
    expected = 1 + sum(layer.weight[0] + layer.bias for layer in build(Around).layers)
    model = start(config(3), build(Around))
    for _ in range(2):
        torch.testing.assert_close(model(x).cpu(), expected)


@ranks.case(layout=("stage0", "stage2", "stage3", "offloaded"))
def the_whole_loop_may_run_on_another_stream(layout):
    engine = start(LAYOUTS[layout])
    side_stream().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream()):
        train(engine, range(2))
    torch.cuda.current_stream().wait_stream(side_stream())
    assert_follows_plain_pytorch(train(engine, range(2, 3)))


@ranks.case(way=("activations", "checkpoint_inputs"))
def what_two_streams_save_can_wait_on_the_host(way):
    def gradients(device, call):
        towers = build(lambda: nn.ModuleList(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(8)))
        left = right = torch.randn(256, 128).to(device).requires_grad_()
        towers.to(device)
        fork(right)
        for first, second in zip(towers[:4], towers[4:], strict=True):
            left = call(first, left)
            with aside(right):
                right = call(second, right)
        (left * join(right)).sum().backward()
        return [param.grad.cpu() for param in towers.parameters()]

    expected = gradients("cpu", nn.Module.__call__)
    shardwise.checkpointing.configure(None, checkpoint_in_cpu=True)
    call = nn.Module.__call__ if way == "activations" else shardwise.checkpointing.checkpoint
    with OffloadActivations() if way == "activations" else contextlib.nullcontext():
        torch.testing.assert_close(gradients("cuda", call), expected)


test_own_streams = ranks.test()
