"""Offload on two simulated GPUs. A race, a mixed device or a look at a copy in flight fails the test."""

import gc
import itertools
import tempfile
import weakref
from unittest import mock

import torch
import torch.distributed as dist
from test_engine_checkpoints import PRECISIONS
from torch import nn, optim

import shardwise
from scenario import (
    ADAM,
    WIDTH,
    Scenario,
    assert_same_weights,
    batch,
    build,
    common_folder,
    config,
    start,
    train,
    train_plain,
)
from shardwise import utils
from shardwise_comm import _torch_private
from shardwise_compile_passes import compile_pass
from shardwise_zero_partition import segment_of
from simulated_cuda import counting, pinned_bytes
from together import Together

gpus = Together(layouts=[("cuda", 2)])
BF16 = PRECISIONS["bf16"][0]
STORES = {
    "pageable": {"device": "cpu"},
    "pinned": {"device": "cpu", "pin_memory": True},
    "disk": {"device": "nvme", "nvme_path": tempfile.gettempdir(), "pin_memory": True},
}
PINNED = {"offload_optimizer": STORES["pinned"], "offload_param": STORES["pinned"]}


class Lopsided(Scenario):
    """In each layer, the first rank owns none of the last matrix, and the second none of the first."""

    accumulate, clip = 2, 0.1

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(2))


class Unknown(optim.SGD):
    """It is stepped on whole tensors, on the device."""


CLIENTS = {
    "torch": lambda params: optim.AdamW(params, **ADAM),
    "torch fused": lambda params: optim.AdamW(params, **ADAM, fused=True),
    "torch fused Adagrad": lambda params: optim.Adagrad(params, 0.1, eps=0.1, fused=True),
    "unknown": lambda params: Unknown(params, 0.1, momentum=0.9),
}
if torch.__version__ < "2.13":  # The simulated device needs 2.13, and on a real GPU 2.11 has no such kernel.
    del CLIENTS["torch fused Adagrad"]


def begin(name, zero, stage=3, **more):
    model = build(Lopsided)
    settings = config(stage, zero, gradient_accumulation_steps=2, gradient_clipping=model.clip, **more)
    if name in CLIENTS:
        settings["optimizer"] = None
        return shardwise.initialize(model=model, optimizer=CLIENTS[name](model.parameters()), config=settings)[0]
    settings["optimizer"] = {"type": name, "params": ADAM if name == "AdamW" else {"lr": 0.02}}
    return shardwise.initialize(model=model, config=settings)[0]


def micro_batch(engine, index):
    x = batch(dist.get_rank(), index).to(engine.device, engine.module.layers[0][0].weight.dtype)
    engine.backward(engine.module.loss(engine, x, 0, 0))
    engine.step()


@gpus.case(name=["Muon", "Lamb", "AdamW", *CLIENTS], store=["pinned"])
@gpus.case(name=["Muon", "torch fused"], store=["pageable", "disk"])
def a_rank_may_own_none_of_a_parameter(name, store):
    zero = {"offload_optimizer": STORES[store], "offload_param": STORES[store]}
    engine, resumed = train(begin(name, zero), range(1)), begin(name, zero)
    assert any(segment.start == segment.stop for segment in map(segment_of, engine.module.parameters()))
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        resumed.load_checkpoint(folder)
    expected = train(begin(name, None), range(2))
    if name not in ("Muon", "Lamb"):
        plain = build(Lopsided)
        expected = train_plain(plain, CLIENTS.get(name, CLIENTS["torch"])(plain.parameters()), range(2))
    for each in (engine, resumed):
        assert_same_weights(train(each, range(1, 2)), expected)


def _whole(get, *arguments):
    return lambda engine: [get(param, *arguments) for param in engine.module.parameters()]


def _saved(engine):
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        (resumed := begin("AdamW", None, **BF16)).load_checkpoint(folder)
    return [READS[name](resumed) for name in ("weights", "gradients", "moments")]


READS = {
    "weights": _whole(utils.safe_get_full_fp32_param),
    "gradients": _whole(utils.safe_get_local_grad),
    "moments": _whole(utils.safe_get_local_optimizer_state, "exp_avg"),
    "state dict": lambda engine: engine.optimizer.state_dict()["state"],
    "checkpoint": _saved,
}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6, check_device=False)


@gpus.case(parked=[False, True])
def readers_see_finished_copies(parked):
    """Each looks right after a backward pass, or right after a call that did not wait."""
    engine, reference = (begin("AdamW", zero, **BF16) for zero in (None if parked else PINNED, None))
    for index, (name, read) in enumerate(READS.items()):
        for each, offset in itertools.product((reference, engine), range(3 if index == 0 else 2)):
            micro_batch(each, 3 * index + offset)
        if parked and name == "checkpoint":  # That needs the gradients on the device, so none may be pending.
            micro_batch(reference, 0)
            micro_batch(engine, 0)
        if parked:
            engine.offload_states(non_blocking=True)
        assert_equal(read(engine), read(reference))
        engine.reload_states(non_blocking=True)


WRITES = {
    "weights": lambda engine, param: utils.safe_set_full_fp32_param(param, torch.ones(param.shape)),
    "gradients": lambda engine, param: utils.safe_set_local_grad(param, torch.ones(_part(param))),
    "moments": lambda engine, param: utils.safe_set_full_optimizer_state(param, torch.ones(param.shape), "exp_avg"),
    "zero_grad": lambda engine, param: engine.module.layers[0][0].zero_grad(),
}


def _part(param):
    return segment_of(param).stop - segment_of(param).start


@gpus.case(parked=[False, True])
def writers_are_not_overtaken_by_a_copy(parked):
    engine, reference = (begin("AdamW", zero) for zero in (None if parked else PINNED, None))
    for each in (reference, engine):
        for index, write in enumerate(WRITES.values(), 1):
            train(each, range(index, index + 1))
            each.backward(each(batch(dist.get_rank(), 0).to(each.device)).sum())
            if parked and each is engine:
                engine.offload_states(non_blocking=True)
            write(each, each.module.layers[0][0].weight)
            each.reload_states(non_blocking=True)
        train(each, range(1))
    assert_same_weights(engine, reference)


@gpus.case(name=["AdamW", "torch"], stage=[0, 2, 3])
def non_blocking_calls_wait_only_for_what_a_script_can_reach(name, stage):
    engine, reference = (train(begin(name, None, stage), range(1)) for _ in range(2))

    def reachable(engine):
        params = list(engine.module.parameters()) if stage < 3 else []
        return [p.data for p in params], [p.grad for p in params], list(engine.optimizer.state.values())

    for index in range(2, 4):
        micro_batch(reference, index)
        micro_batch(engine, index)
        gc.collect()
        before = pinned_bytes()
        with counting() as leaving:
            engine.offload_states(non_blocking=True)
        assert_equal(reachable(engine), reachable(reference))
        with counting() as returning:
            engine.reload_states(non_blocking=True)
        assert leaving["bytes to host"] == returning["bytes to device"] > 0 == leaving["pageable bytes"]
        assert (leaving["host waits"], returning["host waits"]) == (stage < 3 or name == "torch", 0)
    assert pinned_bytes() == before  # The second round reuses the pages of the first.
    assert_same_weights(engine, train_plain(build(Lopsided), steps=range(2)))


@gpus.case()
def state_comes_back_from_disk_as_pinned_as_it_was():
    engine = train(begin("AdamW", PINNED, **BF16), range(1), torch.bfloat16)
    gc.collect()
    before = pinned_bytes()
    engine.offload_states(device="nvme", nvme_path=tempfile.gettempdir())
    assert pinned_bytes() < before
    engine.reload_states()
    assert pinned_bytes() == before


class Checkpointed(Lopsided):
    def forward(self, x, rank=0, step=0):
        for layer in self.layers:
            x = shardwise.checkpointing.checkpoint(layer, x).tanh()
        return x


def _waits_in_a_pass(engine):
    x = batch(0, 0).to(engine.device)
    with counting() as counts:
        engine.backward(engine.module.loss(engine, x, 0, 0))
    assert counts["bytes to device"] > 0 == counts["pageable bytes"]
    return counts["host waits"]


@gpus.case()
def checkpoints_keep_their_inputs_on_the_host_with_no_wait():
    plain = train_plain(build(Checkpointed))
    shardwise.checkpointing.configure(None, checkpoint_in_cpu=True)
    try:
        assert_same_weights(engine := train(start(3, Checkpointed)), plain)
        assert _waits_in_a_pass(engine) == 0
    finally:
        shardwise.checkpointing.configure(None)


def _compiled(passes, zero=None, **options):
    torch.compiler.reset()
    engine = start(3, Lopsided, zero, compile={"deepcompile": True, **options})
    engine.compile(backend="eager", schedule=[(0, passes)])
    return train(engine)


@gpus.case()
def a_compiled_pass_moves_state_and_activations_with_no_wait():
    @compile_pass(local=True)
    def any_size(plan):
        return plan.replace(offload_threshold=0)

    passes = ["zero3_compile", any_size, "offload_adam_states_for_init", "offload_activation_floor"]
    engine = _compiled(passes)
    assert_same_weights(engine, train_plain(build(Lopsided)))
    assert _waits_in_a_pass(engine) == 0


@gpus.case()
def a_symmetric_gather_holds_offloaded_weights_until_it_is_done():
    side = torch.cuda.Stream()

    def gather(own, group):
        """Like torch's, it reads its input on another stream and keeps no reference to it."""
        whole = own.new_empty(group.size() * len(own))
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            dist.all_gather(list(whole.chunk(group.size())), own, group)
        done, memory = side.record_event(), weakref.ref(own.untyped_storage())

        def wait():
            assert memory() is not None, "The input was freed in flight."
            done.wait()

        return whole, wait

    with mock.patch.object(_torch_private, "symmetric_gather", gather):
        engine = _compiled(["zero3_compile"], {"offload_param": STORES["pinned"]}, symmetric_memory=True)
        assert_same_weights(engine, train_plain(build(Lopsided)))
        assert _waits_in_a_pass(engine) == 0
    assert not side.query()  # It has been used, and the host has not waited for it.


test_offload_on_simulated_gpus = gpus.test()
