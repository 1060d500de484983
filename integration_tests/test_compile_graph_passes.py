"""Passes in DeepSpeed's form, `init_z3`, pre-backward hooks and the offload helpers, on real ranks."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
import simulated_cuda
from multirank import run_ranks
from scenario import WIDTH, Scenario, assert_same_weights, batch, build, logged, start, train, train_plain
from shardwise.compile import PlanError, util
from shardwise.compile.init_z3 import WARMUP, init_z3
from together import Together

ranks, on_device = Together([("deferred", 2)]), Together([("cuda", 1)])
aten = torch.ops.aten
GATHER = "zero3_compile"


class Block(nn.Module):
    gain = 1

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.second(self.first(x).tanh()).sin() * 0.5 * self.gain


class Blocks(Scenario):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x, rank=0, step=0):
        return self.layers[1](self.layers[0](x))

    def loss(self, call, x, rank, step):
        return super().loss(call, x[:3] if step == 3 else x, 0, 0)


class DoubledFromStep2(Blocks):
    def after_step(self, step):
        for layer in self.layers:
            layer.gain = 2 if step >= 1 else 1


def double(gm, graph_id, graph_order, profiling_results, create_inputs_fn, mem_budget, param_manager, bwd):
    """In forward and backward, with calls of several kinds, on a copy, and so that a saved value gets a new name."""
    gm = copy.deepcopy(gm)
    for node in list(gm.graph.nodes):
        with gm.graph.inserting_before(node):
            if node.target is aten.mul.Tensor and node.args[1] == 0.5:
                node.args = (gm.graph.call_method("mul", (node.args[0], 2)), 0.5)
            elif node.target is aten.tanh.default:
                node.replace_all_uses_with(gm.graph.call_function(torch.tanh, node.args))
                gm.graph.erase_node(node)
    return gm


def compiled(stage, schedule, backend="eager"):
    engine = start(stage, Blocks, compile={"deepcompile": True})
    engine.register_compile_pass("doubling", double)
    engine.compile(backend=backend, schedule=schedule)
    return engine


@ranks.case()
def a_rewrite_takes_effect_at_its_step():
    engine = compiled(3, [(0, [GATHER]), (2, [GATHER, "doubling", "prefetch"])])
    plain = train_plain(build(DoubledFromStep2))
    assert_same_weights(train(engine), plain)
    with torch.no_grad():
        torch.testing.assert_close(engine(batch(0, 0)), plain(batch(0, 0)))


@ranks.case()
def a_pass_that_analyses_gets_deepspeeds_arguments():
    seen = []

    def look(gm, graph_id, graph_order, profiling_results, create_inputs_fn, mem_budget, param_manager, bwd):
        result, manager = profiling_results[graph_id], param_manager[graph_id]
        assert graph_order[util.get_index_by_graph_id(graph_order, graph_id)] == (graph_id, True)
        weights = util.get_param_nodes(result.fwd_graph, result.param_indices)
        assert [node.name for node in weights] == manager.param_names
        assert len(gm(*create_inputs_fn())) == len(gm.graph.output_node().args[0])
        times, memory = (result.bwd_time, result.bwd_mem) if bwd else (result.fwd_time, result.fwd_mem)
        assert len(times) == len(memory) == len(gm.graph.nodes) and sum(row[1] for row in times) > 0
        if bwd:
            assert all(manager.get_bwd_mapping(gm.graph)[1].values())
        seen.append((bwd, sorted(param.numel for param in manager.params.values())))

    engine = train(compiled(3, [(0, [GATHER, look])]), [0])
    assert seen[:2] == [(bwd, [WIDTH, WIDTH, WIDTH**2, WIDTH**2]) for bwd in (False, True)]
    assert_same_weights(engine, train_plain(build(Blocks), steps=[0]))
    lowered = engine._trainer.compilation.backend.graphs().values()
    assert all(any(map(util.is_release_node, module.graph.nodes)) for module in lowered)


@ranks.case()
def a_pass_can_use_fx_tools_and_what_deepspeed_notes_in_nodes():
    seen = []

    def replace(gm, *_):
        seen.append(min(sum(node.meta[key] for node in gm.graph.nodes) for key in ("alloc_mem", "max_mem")))
        seen.append(sum(node.meta.get(key, 0) for node in gm.graph.nodes for key in ("device_time", "wall_time")))
        doubled = torch.fx.replace_pattern(gm, lambda x: aten.mul.Tensor(x, 0.5), lambda x: aten.mul.Tensor(x, 1.0))
        seen.append(len(doubled))

    plain = build(DoubledFromStep2)
    plain.after_step(1)
    assert_same_weights(train(compiled(3, [(0, [GATHER, replace])]), [0]), train_plain(plain, steps=[0]))
    assert seen and all(seen)


@ranks.case()
def an_engine_that_is_destroyed_while_it_measures_disturbs_no_other():
    destroyed = train(compiled(3, [(0, [GATHER]), (2, [GATHER, "prefetch"])]), [0])
    compilation = destroyed._trainer.compilation
    assert compilation.backend.profiler is not None
    destroyed.destroy()
    assert_same_weights(train(start(3, Blocks), [0]), train_plain(build(Blocks), steps=[0]))


def reduce_by_hand(gm, *others):
    gm.graph.call_function(torch.ops.dc.reduce_grad.default, ())


def with_a_helper(gm):
    reduce_by_hand(gm)


def around_prefetch(gm, *others):
    return shardwise.compile.passes.prefetch.schedule_prefetch(gm, *others)


def drop_an_output(gm):
    output = gm.graph.output_node()
    output.args = (output.args[0][:-1],)


@ranks.case()
def a_pass_that_cannot_run_is_refused_by_name():
    with pytest.raises(PlanError, match=r"reduce_by_hand needs torch\.ops\.dc\.reduce_grad"):
        compiled(1, [(0, [reduce_by_hand])])
    for function, text in (
        (with_a_helper, r"needs torch\.ops\.dc"),
        (around_prefetch, "calls a built-in pass"),
        (drop_an_output, "made a graph .* outputs in"),
    ):
        with pytest.raises(Exception, match=f"{function.__name__} {text}"):
            train(compiled(1, [(0, [function])]))
    engine = start(3, compile={"deepcompile": True})
    contract = SimpleNamespace(requires={"z3_gather_release"}, provides=(), conflicts_with=())
    engine.register_compile_pass("doubling", double, contract)
    with pytest.raises(PlanError, match="doubling needs 'gathers'"):
        engine.compile(schedule=[(0, ["doubling", GATHER])])


@ranks.case(way=("method", "function"))
def init_z3_gives_a_backend_for_torch_compile(way):
    engine, steps = start(3, Blocks), range(WARMUP + 1)
    keys = engine._config.compile_config if way == "method" else SimpleNamespace(free_activation=True)
    backend = init_z3(engine, "eager", keys, {})
    if way == "method":
        engine.module.compile(backend=backend)
    else:
        engine.module = torch.compile(engine.module, backend=backend)
    with logged() as lines:
        train(engine, steps)
    plan = engine.get_compile_plan()
    assert not lines and {name for op in plan.ops if op.kind == "gather" for name in op.items} == set(plan.weights)
    plain = train_plain(build(Blocks), steps=steps)
    with pytest.raises(RuntimeError, match=r"dim|shape"):
        engine(torch.ones(3, 3))
    with torch.no_grad():
        torch.testing.assert_close(engine(batch(0, 0)), plain(batch(0, 0)))
    with pytest.raises(ValueError, match="already compiled"):
        init_z3(engine, "eager", None, {})
    model = engine.module
    engine.destroy()
    if way == "function":  # Only the caller can undo that.
        with pytest.raises(RuntimeError, match="closed with its engine"):
            model(batch(0, 0))
    torch.compiler.reset()


@ranks.case()
def hooks_run_once_before_each_backward():
    engine, seen = start(2, Blocks, gradient_accumulation_steps=3, compile={"deepcompile": True}), []
    engine.compile(backend="eager")
    util.add_pre_backward_hook(seen.append)
    try:
        train(start(2), [0])  # It is not compiled.
        outputs = [engine(batch(0, 0)) + engine(batch(0, 1)) for _ in range(3)]
        for output, backward in zip(outputs, (engine.backward, *[torch.Tensor.backward] * 2), strict=True):
            output.grad_fn.next_functions[0][0].register_hook(lambda *_: seen.append("gradient"))
            backward(output.sum())
            engine.step()
    finally:
        util.pre_backward_hooks.clear()
    assert seen == [False, "gradient", False, "gradient", True, "gradient"]


@ranks.case()
def symmetric_memory_takes_the_name_of_a_group():
    shardwise.comm.enable_symm_mem_for_group(dist.group.WORLD.group_name)
    with pytest.raises(ValueError, match="no process group"):
        shardwise.comm.enable_symm_mem_for_group("absent")


@on_device.case()
def a_rewrite_and_the_offload_passes_share_a_schedule():
    floors = ["offload_adam_states_for_init", "offload_activation_floor", "offload_parameters"]
    planned = ["offload_adam_states", "offload_activation", "offload_parameters", "prefetch"]
    engine = start(3, Blocks, compile={"deepcompile": True}, shardwise={"compile_memory_budget": 1})
    engine.compile(backend="eager", schedule=[(0, [GATHER, *floors]), (2, [GATHER, double, *planned])])
    train(engine, range(2))
    with simulated_cuda.counting() as counts:
        train(engine, range(2, 4))
    plan = engine.get_compile_plan()
    moved = {name for op in plan.ops if op.kind == "offload" for name in op.items}
    assert plan.host_shards and plan.host_states and any(name.endswith("tanh") for name in moved)
    graphs = engine._trainer.compilation.backend.graphs().values()
    assert counts["bytes to host"] and any("offload" in module.code for module in graphs)
    assert_same_weights(engine, train_plain(build(DoubledFromStep2), steps=range(4)))


@on_device.case()
def the_offload_helpers_free_the_device():
    expected = torch.arange(1 << 16).view(256, 256).float()
    before = torch.cuda.memory_allocated()
    values = util.NodeValueOffloadHelper("cuda")
    values.save("a", (expected.cuda().t(), {"rows": expected.cuda()[::2]}, 3), offload=True)
    assert torch.cuda.memory_allocated() == before and values.has_value("a")
    assert values.get_offloaded_value("a")[0].is_cpu
    turned, rest, number = values.load("a")
    assert turned.is_cuda and turned.stride() == (1, 256) and number == 3
    assert torch.equal(turned.cpu(), expected.t()) and torch.equal(rest["rows"].cpu(), expected[::2])
    values.clear()

    before = torch.cuda.memory_allocated()
    tensor, helper = expected.cuda(), util.TensorOffloadHelper()
    arguments = [tensor, tensor[1], "text"]
    helper.offload(arguments)
    assert tensor.is_cpu and torch.cuda.memory_allocated() == before
    assert helper.reload(in_place=False)[0].is_cuda and tensor.is_cpu
    assert helper.reload(in_place=True)[0] is tensor and tensor.is_cuda
    assert torch.equal(tensor.cpu(), expected) and torch.equal(arguments[1].cpu(), expected[1])


test_on_ranks = ranks.test()
test_on_the_device = on_device.test()


def with_inductor():
    with logged() as lines:
        engine = train(compiled(1, [(0, ["zero1_compile", double])], "inductor"), [0])
    plain = build(DoubledFromStep2)
    plain.after_step(1)
    assert_same_weights(engine, train_plain(plain, steps=[0]))
    assert not lines
    torch.compiler.reset()
    with logged() as lines:
        engine = compiled(3, [(0, [GATHER, lambda gm, *_: util.add_mem_profile_nodes(gm.graph, "")])], "inductor")
        assert_same_weights(train(engine, [0]), train_plain(build(Blocks), steps=[0]))
    assert any("without Inductor" in line for line in lines)


def test_inductor_compiles_rewritten_graphs():
    run_ranks(with_inductor, world=1, seconds=600)
