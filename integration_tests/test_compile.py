"""engine.compile() on real ranks. The backend is eager here, since Inductor is slow: see the last test."""

import copy
import os
import tempfile
import weakref
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from multirank import run_ranks
from scenario import (
    WIDTH,
    Scenario,
    assert_same_weights,
    batch,
    build,
    config,
    logged,
    rank_and_world,
    start,
    train,
    train_plain,
)
from shardwise._core.offload.tensors import StateKind
from shardwise.compile import PlanError, compile_pass
from shardwise.compile.passes.offload_adam_states import offload_adam_states_for_init
from shardwise.compile.util import pad_tensors
from shardwise_offload import place_of
from together import Together

# The twin of the CUDA streams is the gloo transport with stricter timing, and there a host store is not the device.
ranks, shared = Together([("deferred", 2)]), Together([("shared", 2)])
GATHER = "zero3_compile"
TUNED = [GATHER, "prefetch", "selective_gather", "keep_gradients"]


class Accumulating(Scenario):
    accumulate = 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.second(self.first(x).tanh()).sin()


class Deep(Scenario):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(4))


class Awkward(Block):
    def forward(self, x):
        x = self.first(x).tanh()
        torch._dynamo.graph_break()
        return self.eagerly(x)

    @torch.compiler.disable
    def eagerly(self, x):
        return self.second(x)


class Unruly(Scenario):
    """Graph breaks, an eager frame, frozen and tied weights, recomputation, and ranks that differ in path and size."""

    accumulate = 2

    def __init__(self):
        super().__init__()
        self.layers.append(Awkward())
        self.layers[1].weight.requires_grad_(False)
        self.layers[2].weight = self.layers[0].weight

    def groups(self):
        return [p for p in self.parameters() if p.requires_grad]

    def loss(self, call, x, rank, step):
        return super().loss(call, x[:3] if step == 2 + rank else x, rank, step)

    def forward(self, x, rank=0, step=0):
        x = checkpoint(self.layers[1], self.layers[0](x), use_reentrant=False).tanh()
        return self.layers[3](self.layers[2](x) if (rank + step) % 2 else x)


class Recomputing(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Clamping(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.2, 0.2)
        return super().forward(x)


class Shifting(nn.Module):
    """Its backward computes nothing."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(4, WIDTH))

    def forward(self, x):
        return x + self.shift


class Inward(Scenario):
    """Layers that recompute or edit their weights inside the graph, and a hook on one of two equal layers."""

    def __init__(self):
        super().__init__()
        self.layers.extend([Recomputing(), Clamping(WIDTH, WIDTH), Shifting()])
        self.layers[2].register_forward_hook(lambda module, inputs, output: 2 * output)


def compiled(kind, stage=3, schedule=None, zero=None, **options):
    engine = start(stage, kind, zero, compile={"deepcompile": True, **options})
    engine.compile(backend="eager", schedule=schedule)
    return engine


def with_room(nbytes):
    """The resident set of a tiny model says little, so the budget is set from the measured peak."""

    @compile_pass(needs="profile")
    def set_budget(plan):
        return plan.replace(budget=max(op.memory for op in plan.ops) + nbytes)

    return set_budget


def traffic(engine, step):
    counts = engine._trainer.model.group.transport.traffic
    before = counts.copy()
    train(engine, [step])
    return counts - before


def nodes(engine, graph):
    graphs = engine._trainer.compilation.backend.graphs()
    return [(node.target, *node.args[1:2]) for node in graphs[graph].graph.nodes if node.op == "call_method"]


@ranks.case()
def awkward_model_matches_plain_pytorch():
    engine = train(compiled(Unruly, 3, [(0, [GATHER]), (2, TUNED)]))
    assert engine.get_compile_plan().kept_weights
    assert_same_weights(engine, train_plain(build(Unruly)))


@ranks.case()
def edits_hooks_and_recomputation_inside_layers():
    engine = train(compiled(Inward, 3, [(0, TUNED)]))
    assert "backward layers.3 #1" in engine._trainer.compilation.backend.graphs()
    assert_same_weights(engine, train_plain(build(Inward)))


@ranks.case()
def kept_weights_and_gradients_travel_once_in_a_step():
    engine = compiled(Accumulating, 3, [(0, [GATHER]), (2, [GATHER, "selective_gather", "keep_gradients"])])
    before, _, _, after = (traffic(engine, step) for step in range(4))
    assert (before["gather"], before["reduce"]) == (3 * 5, 3 * 3)  # The first layer's backward needs no weight.
    assert (after["gather"], after["reduce"]) == (3, 3)
    assert_same_weights(engine, train_plain(build(Accumulating)))
    assert sum("piece" in what for what, _ in engine.get_compile_time()) == 4  # With and without an input gradient.


@ranks.case()
def prefetch_moves_and_fuses_the_nodes():
    @compile_pass(needs="profile")
    def latency_rules(plan):
        return plan.replace(gather_costs=((1, 1.0), (1 << 20, 1.0)))

    engine = compiled(Scenario, 3, [(0, [GATHER]), (2, [GATHER, latency_rules, "prefetch"])])
    engine(batch(0, 0))
    assert ("gather", ("layers.1",)) in nodes(engine, "forward layers.1 #1")
    train(engine, range(3))
    assert traffic(engine, 3)["gather"] == 2
    assert ("gather", ("layers.0", "layers.1", "layers.2")) in nodes(engine, "forward layers.0 #1")
    assert "gather" not in [name for name, *_ in nodes(engine, "forward layers.1 #1")]
    assert_same_weights(engine, train_plain(build()))


@ranks.case()
def a_layer_of_several_blocks_holds_one_at_a_time():
    engine = train(compiled(Deep, 3, [(0, [GATHER])], {"stage3_max_live_parameters": 200}, sync_after_allgather=True))
    order = [name for name, *_ in nodes(engine, "backward layers.1 #1") if name in ("gather", "compute", "release")]
    assert order == ["gather", "compute", "release"] * 2
    assert "reduce" in [name for name, *_ in nodes(engine, "backward layers.1 #1")]
    assert_same_weights(engine, train_plain(build(Deep)))


@shared.case(threshold=(0, 1 << 20))
def large_activations_are_freed_within_their_piece(threshold):
    engine, saved, alive = compiled(Deep, free_activation=True, free_activation_threshold=threshold), [], []
    loss = train(engine, [0])(batch(0, 0)).sum()
    site = list(engine._trainer.compilation.backend._sites.values())[-1]
    piece = site.sources[f"backward {site.name}"].pieces[0]
    run, names = piece.run, set(site.sources[f"backward {site.name}"].activations)

    def watched(inputs):
        saved[:] = [weakref.ref(value) for node, value in zip(piece.inputs, inputs, strict=True) if node in names]
        results = run(inputs)
        alive.append([reference() is not None for reference in saved])
        return results

    piece.run = watched
    engine.backward(loss)
    assert set(alive[0]) == {threshold > 0}


@ranks.case(stage=(0, 1, 2))
def lower_stages_reduce_once_in_a_step(stage):
    schedule = [(0, ["zero1_compile", "keep_gradients"])] if stage == 2 else None
    engine = train(compiled(Accumulating, stage, schedule, double_buffer=False, sync_before_reduce=True), range(3))
    counts = traffic(engine, 3)
    assert counts["reduce"] + counts["average"] == len(engine._trainer.model.units)
    assert_same_weights(engine, train_plain(build(Accumulating)))


@ranks.case(states=("offload_adam_states", "offload_adam_states_sync"))
def offloading_follows_the_budget(states):
    @compile_pass(local=True)
    def any_size(plan):
        return plan.replace(offload_threshold=0, free_threshold=0)

    first = [GATHER, any_size, "offload_parameters", "offload_adam_states_for_init", "offload_activation_floor"]
    later = [GATHER, any_size, with_room(-(1 << 20)), "offload_activation", states, "free_activation"]
    engine, seen = compiled(Deep, 3, [(0, first), (2, later)], offload_parameters=True), []

    def places():
        return {place_of(tensor) for tensor in engine._trainer.model.state_tensors.of_kind(StateKind.OPTIMIZER)}

    engine.module.register_forward_hook(
        lambda *_: seen.append((places(), engine._trainer.compilation._runtime.held_bytes()))
    )
    train(engine)
    assert seen[1][0] == seen[3][0] == {"cpu"}
    assert places() == {"cpu"}  # The update had no room for it either.
    assert seen[1][1] < -sum(engine.get_compile_plan().states.values())  # Activations were away too.
    assert {place_of(unit.weights) for unit in engine._trainer.model.units} == {"cpu"}
    assert_same_weights(engine, train_plain(build(Deep)))


@ranks.case()
def state_that_a_script_reloads_is_parked_again_by_the_plan():
    @compile_pass(local=True)
    def travelling(plan):
        return offload_adam_states_for_init(plan.replace(masters={}))

    engine = train(compiled(Accumulating, 3, [(0, [GATHER, travelling])]), range(2))

    def places():
        return {place_of(tensor) for tensor in engine._trainer.model.state_tensors.of_kind(StateKind.OPTIMIZER)}

    for _ in range(2):
        engine(batch(0, 0))
        assert places() == {"cpu"}
        engine.offload_states(device="nvme", nvme_path=tempfile.gettempdir())
        engine.reload_states()
        assert places() == {None}
    assert_same_weights(train(engine, range(2, 4)), train_plain(build(Accumulating)))


@shared.case()
def checkpoints_evaluation_and_gradients_by_hand():
    folders = [tempfile.mkdtemp() if rank_and_world()[0] == 0 else None]
    torch.distributed.broadcast_object_list(folders)
    eager = train(start(3), [0])
    eager.save_checkpoint(folders[0])
    engine = compiled(Scenario, 3, [(0, TUNED)])
    engine.load_checkpoint(folders[0])
    assert list(engine.state_dict()) == list(eager.state_dict())
    plain, x = train_plain(build()), batch(0, 0)
    train(engine, [1, 2, 3])
    with torch.no_grad():
        torch.testing.assert_close(engine(x), plain(x))
    got, wanted = (torch.autograd.grad(m(x).sum(), m.layers[1].weight) for m in (engine, plain))
    torch.testing.assert_close(got, wanted)
    assert not engine._trainer.model.has_gradients
    engine.save_checkpoint(folders[0])
    eager.load_checkpoint(folders[0])
    assert_same_weights(eager, plain)
    torch.testing.assert_close(copy.deepcopy(engine.module)(x), plain(x))
    engine.destroy()
    torch.testing.assert_close(engine.module(x), plain(x))


class Retaining(Scenario):
    """Two backward passes through one graph, and a layer that differs from its like only in its strides."""

    def __init__(self):
        super().__init__()
        weight = self.layers[2].weight
        weight.data = weight.data.t().contiguous().t()

    def learn(self, call, backward, x, rank, step):
        result = call(x, rank, step)
        backward(result.mean(), retain_graph=True)
        backward(result.square().mean())


@shared.case()
def retained_graphs_and_other_strides():
    seen = set()

    def strict(module, examples):
        def run(*inputs):
            seen.update(a.stride() == b.stride() for a, b in zip(inputs, examples, strict=True) if a.shape == (8, 8))
            return module(*inputs)

        return run

    engine = start(3, Retaining, compile={"deepcompile": True})
    engine.compile(backend=strict)
    assert_same_weights(train(engine), train_plain(build(Retaining)))
    assert seen == {True}


class Summing(nn.Module):
    """Its weight is large, and gets its gradient outside any graph."""

    def __init__(self):
        super().__init__()
        self.weight, self.layers = nn.Parameter(torch.zeros(1 << 15)), nn.ModuleList()

    def forward(self, size):
        return (self.weight * size).sum()

    def groups(self):
        return [self.weight]

    accumulate, clip = 4, 0.0


@shared.case()
def kept_gradients_are_summed_in_the_dtype_that_was_asked_for():
    options = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    engine = start(2, Summing, compile={"deepcompile": True}, **options)
    engine.compile(backend="eager")
    access = engine._trainer.compilation._runtime.access
    access.keep((), access.gradient_bytes())
    for size in (1024, 4, 4):  # In bf16 each of the small ones would be lost.
        engine.backward(engine(size))
        engine.step()
    assert set(shardwise.utils.safe_get_full_grad(engine.module.weight).tolist()) == {258}


class Overflowing(Scenario):
    def __init__(self):
        super().__init__()
        del self.layers[1:]

    def loss(self, call, x, rank, step):
        return super().loss(call, x, rank, step) * (torch.inf if step < 2 else 1)


@shared.case()
def the_profile_waits_for_the_optimizer_state():
    engine = start(3, Overflowing, compile={"deepcompile": True}, fp16={"enabled": True, "initial_scale_power": 4})
    engine.compile(backend="eager", schedule=[(0, [GATHER, "prefetch"]), (1, TUNED)])
    train(engine, dtype=torch.half)
    assert engine.skipped_steps == 2
    assert engine.get_compile_plan().states == engine._trainer.compilation._runtime.states.sizes() != {}


@shared.case()
def an_entry_is_not_revived_after_the_next():
    engine = compiled(Overflowing, 3, [(0, TUNED), (1, [GATHER])])
    assert train(engine, [2, 3]).get_compile_plan() is None


@shared.case()
def settings_without_effect_are_named():
    with logged() as lines:
        engine = train(start(1, compile={"deepcompile": True}, shardwise={"compile_memory_budget": 5}), [0])
        engine.compile(backend="eager")
    for text in ("until the script calls engine.compile()", "compile_memory_budget has no effect"):
        assert any(text in line for line in lines) == (engine.global_rank == 0)


@shared.case()
def without_deepcompile_or_an_optimizer():
    engine = start(3)
    engine.compile(backend="aot_eager")
    assert engine.is_compiled
    assert_same_weights(train(engine), train_plain(build()))
    settings = config(3, compile={"deepcompile": True}, bf16={"enabled": True})
    del settings["optimizer"]
    engine, x = shardwise.initialize(model=build(), config=settings)[0], batch(0, 0).bfloat16()
    engine.compile(backend="eager")
    with torch.no_grad():
        torch.testing.assert_close(engine(x), build().bfloat16()(x))
    assert engine.get_compile_time()


@shared.case()
def own_passes_logs_and_errors():
    engine = start(3, compile={"deepcompile": True, "debug_log": True, "symmetric_memory": True})
    for schedule, message in [
        ([(0, ["prefetch", GATHER])], "Put gather_and_release before it"),
        ([(0, [])], "must gather"),
    ]:
        with pytest.raises(PlanError, match=message):
            engine.compile(schedule=schedule)
    engine.register_compile_pass("keep", lambda plan: plan.replace(kept_weights=frozenset({"layers.1"})))
    home = os.getcwd()
    with tempfile.TemporaryDirectory() as folder, logged() as lines:
        os.chdir(folder)
        try:
            engine.compile(backend="eager", schedule=[(0, [GATHER]), (2, [GATHER, "keep"])])
            train(engine)
        finally:
            os.chdir(home)
        log = Path(folder, "compile_log", f"rank{engine.global_rank}")
        assert len([ElementTree.parse(path) for path in log.glob("step-2-*.svg")]) == 3
        assert "runtime.gather(('layers.1',))" in (log / "step-2-1-gather_and_release.graphs.txt").read_text()
    assert engine.get_compile_plan().kept_weights == {"layers.1"}
    assert any("symmetric_memory has no effect" in line for line in lines) == (engine.global_rank == 0)


@shared.case()
def padding_reaches_the_largest_size():
    rank, _ = rank_and_world()
    ids, mask = pad_tensors([(torch.ones(1, 2 + rank), 1, 7), (torch.ones(3 - rank, 1), 0, 0)])
    assert ids.tolist() == [[1, 1, 1 if rank else 7]]
    assert mask.flatten().tolist() == [1, 1, 0 if rank else 1]


test_compiled_with_deferred_streams = ranks.test()
test_compiled_in_shared_memory = shared.test()


class Dropping(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.25))


class Random(Accumulating):
    def __init__(self):
        super().__init__()
        self.layers[0] = Dropping(WIDTH, WIDTH)

    def forward(self, x, rank=0, step=0):
        torch.manual_seed(7 * step + rank)
        return super().forward(x)


def _with_inductor():
    engine = start(3, Random, compile={"deepcompile": True})
    engine.compile(schedule=[(0, [GATHER]), (2, TUNED)])
    assert_same_weights(train(engine), train_plain(build(Random)))


def test_inductor_matches_plain_pytorch_across_the_new_plan():
    run_ranks(_with_inductor, mode="torch")
