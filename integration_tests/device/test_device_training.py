"""The engine's features on simulated GPUs, through the NCCL transport and the .cu kernels."""

import functools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from device_runs import (
    ADAM,
    PINNED,
    PRECISIONS,
    Model,
    assert_follows_plain_pytorch,
    batch,
    build,
    config,
    flat,
    masters,
    start,
    train,
)
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
import shardwise_comm
import simulated_cuda
from multirank import run_ranks
from scenario import common_folder
from together import STAGES, Together

ranks, four_ranks = Together([("cuda", 2)]), Together([("cuda", 4)])
BF16 = PRECISIONS["bf16"]


@ranks.case(stage=STAGES, precision=PRECISIONS)
def stages_and_precisions(stage, precision):
    engine = start(config(stage, **PRECISIONS[precision]))
    with simulated_cuda.counting() as counts:
        train(engine)
    assert type(shardwise_comm.connect().transport).__name__ == "NcclTransport"
    assert counts["kernels"] and counts["nccl reduce_scatter" if stage else "nccl all_reduce"]
    assert_follows_plain_pytorch(engine, precision)


@ranks.case(stage=(1, 2, 3), device=("cpu", "nvme"), pin=(False, True))
def offload(stage, device, pin):
    with common_folder() as folder:
        place = {"device": device, "pin_memory": pin} | ({"nvme_path": str(folder)} if device == "nvme" else {})
        zero = {"offload_optimizer": place} | ({"offload_param": place} if stage == 3 else {})
        assert_follows_plain_pytorch(train(start(config(stage, zero, **BF16))), "bf16")


OPTIONS = {
    "part_offloaded": config(3, {"offload_optimizer": PINNED | {"ratio": 0.5}}),
    "weights_offloaded": config(3, {"offload_param": PINNED}),
    "timed": config(3, wall_clock_breakdown=True, memory_breakdown=True),
    "sparse": config(2, sparse_gradients=True),
    "no_overlap": config(2, {"overlap_comm": False}),
    "predivided": config(2, gradient_predivide_factor=2.0),
    "weights_kept": config(3, {"stage3_max_reuse_distance": 1e9}),
    "autocast": config(3, torch_autocast={"enabled": True, "dtype": "bfloat16"}),
    "fp32_sums": config(2, communication_data_type="fp32", data_types={"grad_accum_dtype": "fp32"}, **BF16),
}


@ranks.case(name=OPTIONS)
def options(name):
    assert_follows_plain_pytorch(train(start(OPTIONS[name])), "bf16" if name in ("autocast", "fp32_sums") else "fp32")


@four_ranks.case(offloaded=(False, True))
def hybrid_sharding(offloaded):
    zero = {"mics_shard_size": 2} | ({"offload_optimizer": PINNED} if offloaded else {})
    assert_follows_plain_pytorch(train(start(config(3, zero))))


@four_ranks.case(offloaded=(False, True))
def secondary_copies(offloaded):
    zero = {"zero_hpz_partition_size": 2} | ({"offload_param": PINNED} if offloaded else {})
    assert_follows_plain_pytorch(train(start(config(3, zero))))


class OwnAdamW(torch.optim.AdamW):
    pass


CLIENTS = {
    "plain": functools.partial(torch.optim.AdamW, foreach=False, **ADAM),
    "foreach": functools.partial(torch.optim.AdamW, foreach=True, **ADAM),
    "fused": functools.partial(torch.optim.AdamW, fused=True, **ADAM),
    "subclass": functools.partial(OwnAdamW, **ADAM),
}


@ranks.case(kind=CLIENTS, offloaded=(False, True))
def torch_optimizers(kind, offloaded):
    settings = config(3, {"offload_optimizer": PINNED} if offloaded else {})
    assert_follows_plain_pytorch(train(start(settings, optimizer=CLIENTS[kind])))


def movement_with(kind, offloaded=False):
    zero = {"offload_optimizer": PINNED} if offloaded else {}
    engine = train(start(config(3, zero, optimizer={"type": kind, "params": {"lr": 1e-3}})))
    return masters(engine) - flat(build())


@pytest.mark.parametrize("kind", ["Lamb", "Lion", "Adagrad", "SGD", "Muon"])
def test_fused_optimizers_move_the_weights_as_on_the_cpu(kind):
    """The CPU's kernels are compared with plain PyTorch elsewhere. On a GPU, Muon orthogonalises in bf16."""
    expected = run_ranks(movement_with, kind)[0]
    for movement in run_ranks(movements_on_the_device, kind, mode="cuda")[0]:
        assert torch.dist(movement, expected) < (0.05 if kind == "Muon" else 0.01) * expected.norm()


def movements_on_the_device(kind):
    return [movement_with(kind, offloaded) for offloaded in (False, True)]


@ranks.case(stage=(0, 2, 3))
def the_update_as_a_cuda_graph(stage):
    engine = start(config(stage, graph_harvesting=True))
    with simulated_cuda.counting() as counts:
        train(engine)
    assert counts["graph replays"] == 2  # The first step captures.
    assert_follows_plain_pytorch(engine)


def recompute_from_the_host(layer, x):
    shardwise.checkpointing.configure(None, checkpoint_in_cpu=True)
    return shardwise.checkpointing.checkpoint(layer, x)


RECOMPUTATIONS = {
    "none": nn.Module.__call__,
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non_reentrant": functools.partial(checkpoint, use_reentrant=False),
    "inputs_on_the_host": recompute_from_the_host,
}


@ranks.case(way=RECOMPUTATIONS, bare_backward=(False, True))
def recomputation(way, bare_backward):
    engine = start(config(3), build(lambda: Model(call=RECOMPUTATIONS[way])))
    assert_follows_plain_pytorch(train(engine, backward=torch.Tensor.backward if bare_backward else None))


@ranks.case(stage=(0, 2, 3), non_blocking=(False, True), client=(None, "foreach"))
def states_leave_and_come_back(stage, non_blocking, client):
    engine = train(start(config(stage), optimizer=CLIENTS.get(client)), range(1))
    before = torch.cuda.memory_allocated()
    engine.offload_states(non_blocking=non_blocking)
    torch.cuda.synchronize()
    engine.reload_states(non_blocking=non_blocking)
    engine.offload_states()
    assert before - torch.cuda.memory_allocated() >= flat(build()).nbytes  # At least this rank's two moments.
    engine.reload_states(non_blocking=non_blocking)
    assert_follows_plain_pytorch(train(engine, range(1, 3)))


RESUMPTIONS = {
    "on_another_stage": (config(3), config(1), None),
    "from_a_background_save": (config(3, shardwise={"async_save": True}), config(2), None),
    "into_offload": (config(2), config(3, {"offload_optimizer": PINNED, "offload_param": PINNED}), None),
    "out_of_offload": (config(3, {"offload_optimizer": PINNED, "offload_param": PINNED}), config(0), None),
    "with_a_fused_torch_optimizer": (config(3), config(2), CLIENTS["fused"]),
}


@ranks.case(name=RESUMPTIONS)
def a_run_resumes(name):
    saving, loading, optimizer = RESUMPTIONS[name]
    with common_folder() as folder:
        engine = train(start(saving, optimizer=optimizer), range(2))
        engine.save_checkpoint(folder, client_state={"tensor": torch.ones(2, device=engine.device)})
        next_random = torch.rand(4, device=engine.device)
        train(engine, range(2, 3))  # Beside a save in the background.
        engine.wait_for_checkpoint()
        engine = start(loading, optimizer=optimizer)
        _, client_state = engine.load_checkpoint(folder)
    assert client_state["tensor"].tolist() == [1, 1]
    assert torch.equal(torch.rand(4, device=engine.device), next_random)
    assert_follows_plain_pytorch(train(engine, range(2, 3)))


def pinned_by_a_background_save():
    engine = start(config(3, shardwise={"async_save": True}), nn.Linear(600, 1000))
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        engine.wait_for_checkpoint()
        written = sum(file.stat().st_size for file in Path(folder).rglob("*.safetensors"))
    return simulated_cuda.pinned_bytes() / (written / dist.get_world_size())


def test_a_background_save_pins_no_more_than_it_writes():
    assert run_ranks(pinned_by_a_background_save, mode="cuda") == pytest.approx([1, 1], rel=0.05)


@ranks.case()
def weights_are_exported():
    engine = train(start(config(3, {"stage3_gather_16bit_weights_on_model_save": True}, **BF16)), range(1))
    with common_folder() as folder:
        engine.save_16bit_model(folder, "model.safetensors")
        dist.barrier()
        saved = load_file(Path(folder, "model.safetensors"))["layers.1.up.weight"]
    assert torch.equal(saved, engine.module.layers[1].up.weight.cpu())


@ranks.case(precision=("bf16", "fp16"))
def an_infinite_loss_on_one_rank_skips_the_step(precision):
    engine = start(config(3, gradient_accumulation_steps=1, **PRECISIONS[precision]))
    before = masters(engine)
    engine.backward(engine(batch(0, 0).to(engine.device)) * (torch.inf if dist.get_rank() else 1))
    engine.step()
    assert engine.skipped_steps == 1
    assert torch.equal(masters(engine), before)


@ranks.case()
def unused_parameters_cost_stage_0_one_wait():
    model = build()
    model.unused = nn.ModuleList(nn.Linear(2, 2) for _ in range(5))
    engine = train(start(config(0, {"reduce_bucket_size": 1e9}, gradient_accumulation_steps=1), model))
    ids = batch(0, 0).to(engine.device)
    with simulated_cuda.counting() as counts:
        engine.backward(engine(ids))
    assert counts["host waits"] == 1
    assert [param.grad is None for param in (model.unused[0].bias, model.head.weight)] == [True, False]


@ranks.case(name=("weight", "bias"), parked=(False, True))
def one_ranks_edit_reaches_all(name, parked):
    engine = start(config(3))
    weight = getattr(engine.module.layers[0].up, name)  # The bias stays whole.
    if parked:
        engine.offload_states()
    with shardwise.zero.GatheredParameters([weight], modifier_rank=0):
        if dist.get_rank() == 0:
            weight.data.fill_(2)
    assert weight.unique().tolist() == [2]


# The stage, what is offloaded from the start, and the options of the passes.
COMPILATIONS = {
    "stage_1": (1, {}, {}),
    "stage_3": (3, {}, {}),
    "states": (3, {}, {"offload_opt_states": True}),
    "activations": (3, {}, {"offload_activation": True}),
    "parameters": (3, {"offload_param": PINNED}, {"offload_parameters": True}),
}


@ranks.case(name=COMPILATIONS)
def compile_passes(name):
    """Seven steps, since the default schedule changes its plan after five. Inductor would need Triton."""
    stage, zero, passes = COMPILATIONS[name]
    budget = {"compile_memory_budget": 1} if passes else {}
    engine = start(config(stage, zero, compile={"deepcompile": True, **passes}, shardwise=budget))
    engine.compile(backend="eager")
    with simulated_cuda.counting() as counts:
        train(engine, range(7))
    assert name != "states" or counts["bytes to host"] > flat(build()).nbytes
    assert_follows_plain_pytorch(engine)
    torch.compiler.reset()


test_training = ranks.test()
test_training_on_four_ranks = four_ranks.test()
