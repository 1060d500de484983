"""`compile.util` on the graphs of every tracer."""

import csv

import pytest
import torch
from functorch.compile import aot_function, make_boxed_func
from torch import nn
from torch.fx import Graph, symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.shape_prop import ShapeProp

from shardwise.compile import util


def through_views(weight, x):
    turned = torch.transpose(input=weight, dim0=0, dim1=1)[:, :2]
    left, right = x.split(2)
    values, indices = left.sort()
    hidden = torch.add(values, other=right.T.T)
    return torch.mm(hidden, turned), indices


def by_dynamo(function, *inputs):
    graphs = []
    torch.compile(function, backend=lambda gm, _: graphs.append(gm) or gm.forward, dynamic=True)(*inputs)
    torch.compiler.reset()
    return graphs[0]


def by_symbolic_trace(function, *inputs):
    module = symbolic_trace(function)
    ShapeProp(module).propagate(*inputs)
    return module


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, weight, x):
        return self.function(weight, x)


TRACERS = {
    "make_fx": lambda function, *inputs: make_fx(function)(*inputs),
    "symbolic": lambda function, *inputs: make_fx(function, tracing_mode="symbolic")(*inputs),
    "symbolic_trace": by_symbolic_trace,
    "dynamo": by_dynamo,
    "export": lambda function, *inputs: torch.export.export(Calling(function), inputs).graph_module,
}


def named(graph, *starts):
    return next(node for node in graph.nodes if node.name.removeprefix("l_").startswith(starts))


@pytest.mark.parametrize("tracer", TRACERS)
def test_uses_and_values_in_flight_follow_views(tracer, tmp_path):
    graph = TRACERS[tracer](through_views, torch.ones(5, 3), torch.ones(4, 3)).graph
    weight, x, sort, mm = (named(graph, name) for name in ("weight", "x", "sort", "mm"))
    add = named(graph, "add", "hidden")
    last, ending = util.get_last_uses(graph)
    assert (last[weight], last[x], last[mm].op) == (mm, add, "output")
    assert {(node, user) for user, nodes in ending.items() for node in nodes} == set(last.items())
    uses = util.get_real_uses(graph)
    assert (uses[weight], uses[x], uses[mm]) == ([mm], [add, sort], [])

    util.count_inflight_values(graph, tmp_path / "sizes.csv")
    rows = {row["Node"]: row for row in csv.DictReader((tmp_path / "sizes.csv").read_text().splitlines())}
    # After the sum: the weight, the indices and the sum. After the product: it and the indices, which are returned.
    assert int(rows[add.name]["inflight_size"]) == 60 + 48 + 24
    assert int(rows["mm"]["inflight_size"]) == int(rows["mm"]["inflight_size_in_output"]) == 48 + 16


def through_undeclared_views(weight, x):
    passed_on = torch.einsum("ij->ji", nn.functional.dropout(weight, 0.5, training=False).type_as(x))
    first, second = torch.broadcast_tensors(passed_on.H.unsafe_chunk(1)[0], x)
    return torch.mm(nn.functional.dropout(first, 0.5), second).cos()


@pytest.mark.parametrize("tracer", ["symbolic_trace", "dynamo", "export"])
def test_a_view_that_no_schema_declares_keeps_its_source_alive(tracer):
    graph = TRACERS[tracer](through_undeclared_views, torch.ones(3, 3), torch.ones(3, 3)).graph
    last, uses = util.get_last_uses(graph)[0], util.get_real_uses(graph)
    for source in (named(graph, "weight"), named(graph, "x")):
        assert last[source] is named(graph, "mm") and named(graph, "dropout_1") in uses[source]


def test_every_result_that_is_written_to_an_argument_keeps_it_alive():
    def largest(x, values, indices):
        return torch.max(x, 0, out=(values, indices))[1].neg()

    graph = make_fx(largest)(torch.ones(2, 2), torch.ones(2), torch.ones(2, dtype=torch.int64)).graph
    last = util.get_last_uses(graph)[0]
    assert (last[named(graph, "x")], last[named(graph, "indices")]) == (named(graph, "max"), named(graph, "neg"))


def test_modules_edits_and_unused_views_keep_a_value_alive():
    graph = symbolic_trace(nn.Sequential(nn.Tanh(), nn.Flatten(), nn.ReLU(inplace=True), nn.Linear(2, 2))).graph
    _, tanh, _, _, linear, _ = graph.nodes
    assert util.get_last_uses(graph)[0][tanh] is linear
    with pytest.raises(ValueError, match="ShapeProp"):
        util.count_inflight_values(graph, "never.csv")
    graph = Graph()
    x = graph.placeholder("x")
    view = graph.call_function(torch.ops.aten.t.default, (x,))
    graph.output(())
    assert util.get_last_uses(graph) == ({x: view}, {view: [x]}) and util.get_real_uses(graph)[x] == []
    assert view.target in util.get_no_copy_ops() and torch.ops.aten.mm.default not in util.get_no_copy_ops()


def test_activations_are_what_forward_saves_beside_the_parameters():
    graphs = []

    def keep(module, _):
        graphs.append(module.graph)
        return make_boxed_func(module)

    weight = torch.ones(2, 2, requires_grad=True)
    aot_function(lambda weight, x: (x * weight).tanh() * weight, keep)(weight, torch.ones(2, 2)).sum().backward()
    forward, backward = graphs
    saved = [node.name for node in forward.output_node().args[0][1:]]
    names = util.get_activation_node_names(backward, util.get_param_nodes(forward, [(0, 7, (2, 2))]), saved)
    assert {"primals_2", "tanh"} <= set(names) == set(saved) - {"primals_1"}


def test_memory_probes_print_and_change_nothing(capsys):
    module = symbolic_trace(lambda x, y: x + y)
    util.add_mem_profile_nodes(module.graph, "fwd")
    module.graph.eliminate_dead_code()
    module.recompile()
    assert module(1, 2) == 3
    lines = [line.partition(" alloc_mem=")[0] for line in capsys.readouterr().out.splitlines()]
    assert lines == ["fwd Mem x", "fwd Mem y", "fwd Mem add"]


def test_fake_tensors_become_real_with_their_layout():
    inputs = torch.ones(3, 5, dtype=torch.bfloat16).t(), torch.ones(4, dtype=torch.int64).expand(2, 4)
    graph = make_fx(lambda x, index: x[index], tracing_mode="symbolic")(*inputs).graph
    examples = [node.meta["val"] for node in util.get_input_nodes(graph)]
    state, size = torch.get_rng_state(), examples[0].shape[0]
    with examples[0].fake_mode:
        made = util.materialize_fake({"inputs": examples, "size": size, "others": ["text", size / 2, size > 9]})
    for real, given in zip(made["inputs"], inputs, strict=True):
        assert (type(real), real.shape, real.stride()) == (torch.Tensor, given.shape, given.stride())
    assert made["inputs"][0].std() > 0 and not made["inputs"][1].any() and made["size"] == 5
    assert [(type(each), each) for each in made["others"]] == [(str, "text"), (float, 2.5), (bool, False)]
    assert torch.equal(state, torch.get_rng_state()) and util.tensor_meta_size(examples[0]) == 30
