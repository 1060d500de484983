"""`compile.util`. On a CPU DeepSpeed has no native library, so it can neither compile nor list the views itself."""

import contextlib
import csv
import io
import tempfile
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.compile import util
from deepspeed.compile.init_z3 import WARMUP
from torch.fx.experimental.proxy_tensor import make_fx

if not util.is_deepcompile_supported():
    util.get_no_copy_ops = lambda: {torch.ops.aten.t.default, torch.ops.aten.view.default}


def traced(**options):
    def forward(weight, x):
        turned = weight.t()
        hidden = x.sin()
        result = (hidden @ turned).view(-1)
        return result.cos(), hidden, turned

    return make_fx(forward, **options)(torch.ones(2, 4), torch.ones(3, 4))


def names(nodes):
    return [node.name for node in nodes]


def case_uses():
    graph = traced().graph
    last, ending = util.get_last_uses(graph)
    uses = util.get_real_uses(graph)
    return [
        {node.name: user.name for node, user in last.items()},
        {user.name: sorted(names(nodes)) for user, nodes in ending.items()},
        {node.name: names(uses[node]) for node in graph.nodes},
    ]


def case_values_in_flight():
    graph = traced().graph
    for size, node in enumerate(graph.nodes):
        node.meta["tensor_size"] = 0 if node.op == "output" else 1 << size
    with tempfile.TemporaryDirectory() as folder:
        util.count_inflight_values(graph, f"{folder}/sizes.csv")
        header, *rows = csv.reader(Path(folder, "sizes.csv").read_text().splitlines())
    return [header, [row[:8] for row in rows[:-1]]]


def case_inputs_and_sizes():
    graph = traced().graph
    weights = util.get_param_nodes(graph, [(0, 11, (2, 4))])
    weights[0].meta["comm"] = True
    return [
        names(util.get_input_nodes(graph)),
        util.get_activation_node_names(graph, weights, ["weight_1", "x_1", "sin"]),
        [bool(util.is_comm_op(node)) for node in graph.nodes],
        [util.tensor_meta_size(node.meta["tensor_meta"]) for node in graph.nodes if "tensor_meta" in node.meta],
        [util.dtype_to_elem_size(dtype) for dtype in (torch.half, torch.float, torch.double)],
        [util.get_index_by_graph_id([(5, True), (9, False)], number) for number in (9, 1)],
        [util.is_backend_inductor(name) for name in ("inductor", "eager")],
        WARMUP,
    ]


def case_probes_and_logging():
    deepspeed.init_distributed()
    module = traced()
    util.add_mem_profile_nodes(module.graph, "forward")
    module.recompile()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        results = module(torch.ones(2, 4), torch.ones(3, 4))
        util.log_rank0("silent")
        util.log_rank0("shown", enable=True)
    return [results, [line.partition(" alloc_mem=")[0] for line in printed.getvalue().splitlines()]]


def case_fake_tensors_and_offload_helpers():
    examples = [node.meta["val"] for node in util.get_input_nodes(traced(tracing_mode="fake").graph)]
    floats, integers, number = util.materialize_fake((examples[0], examples[1].long(), 3))
    values = util.NodeValueOffloadHelper("cpu")
    values.save("a", (torch.ones(2, requires_grad=True), 4), offload=True)
    kept = [values.load("a"), values.load("a")[0].requires_grad, values.get_offloaded_value("a"), values.has_value("a")]
    values.clear()
    helper, tensor = util.TensorOffloadHelper(), torch.arange(4.0)
    helper.offload([tensor, tensor[1:], None])
    back = helper.reload(in_place=True)
    return [list(floats.shape), integers, number, kept, values.has_value("a"), back, back[0] is tensor]


def case_padding():
    deepspeed.init_distributed()
    return util.pad_tensors([(torch.ones(2, 1 + 2 * dist.get_rank()), 1, -1)])
