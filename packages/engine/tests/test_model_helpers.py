"""Random states, tiles, leaves, OnDevice and the config's keys for the process, against plain PyTorch."""

import gc
import logging
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import shardwise
from scenario import WIDTH, Scenario, build, check, common_folder, config, logged, rank_and_world, start, train, weights
from shardwise import OnDevice, checkpointing, utils, zero
from shardwise.runtime.checkpoint_engine import TorchCheckpointEngine
from shardwise.utils.zero_to_fp32 import get_model_state_files
from together import Together

ranks = Together([("shared", 2), ("cuda", 2)])


def device():
    return shardwise.get_accelerator().current_device_name()


@ranks.case(tracked=(False, True))
def a_checkpoint_replays_every_random_state(tracked):
    tracker, layer = checkpointing.get_cuda_rng_tracker(), nn.Linear(8, 8, device=device())
    x = torch.randn(16, 8, device=device())

    def block(*, x):  # torch finds no device in a keyword.
        x = nn.functional.dropout(layer(x))
        with tracker.fork() if tracked else torch.enable_grad():
            return nn.functional.dropout(layer(x))

    def run(call):
        checkpointing.model_parallel_cuda_manual_seed(5)
        if not tracked:
            tracker.reset()
        loss = call(x=call(x=x)).square().sum()
        gradients = [torch.autograd.grad(loss, layer.weight, retain_graph=True) for _ in range(2)]
        return gradients, block(x=x)

    torch.testing.assert_close(run(lambda x: checkpointing.checkpoint(block, x=x)), run(block), atol=0, rtol=0)
    tracker.reset()


@ranks.case()
def only_the_forked_state_differs_between_tensor_parallel_ranks():
    rank, tracker = rank_and_world()[0], checkpointing.get_cuda_rng_tracker()
    checkpointing.configure(SimpleNamespace(get_tensor_model_parallel_rank=lambda: rank))
    checkpointing.model_parallel_cuda_manual_seed(1)
    with tracker.fork():
        own = torch.rand(3, device=device())
    common = torch.rand(3, device=device())
    for seed, drawn in ((1, common), (2719 + rank, own)):
        torch.manual_seed(seed)
        assert drawn.equal(torch.rand(3, device=device()))
    for name, seed in (("model-parallel-rng", 0), ("other", 2719 + rank)):
        with pytest.raises(ValueError, match="Choose another"):
            tracker.add(name, seed)
    tracker.reset()
    with pytest.raises(ValueError, match="model_parallel_cuda_manual_seed"), tracker.fork():
        pass


class Tiled(Scenario):
    """Each layer is small enough to be gathered as one."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(zero.TiledLinear(WIDTH, WIDTH, in_splits=3, out_splits=2, init_linear=layer))
            for layer in self.layers
        )


@ranks.case()
def stage_3_holds_one_tile_at_a_time():
    check(Tiled, 3)
    engine, whole = start(3, Tiled, {"stage3_prefetch_bucket_size": 0}), []
    tiles = [module for module in engine.modules() if isinstance(module, nn.Linear)]

    def count(*_):
        whole.append(sum(tile.weight.ds_status is zero.ZeroParamStatus.AVAILABLE for tile in tiles))

    for tile in tiles:
        tile.register_forward_pre_hook(count)
    train(engine, steps=[0, 1])
    assert whole == [1] * 36
    with zero.unwrap_model_for_generation(engine) as unwrapped, torch.no_grad():
        unwrapped(torch.ones(1, WIDTH, device=device()))
    assert whole[-1] == 18
    train(engine, steps=[2])
    assert whole[-1] == 1


@ranks.case(source_is_sharded=(False, True))
def sharded_tiles_take_the_weights_of_rank_0(source_is_sharded):
    torch.manual_seed(0)
    first = nn.Linear(7, 5, device=device())
    with zero.Init():
        tiled = zero.TiledLinear(7, 5, in_splits=2, out_splits=3)
    torch.manual_seed(rank_and_world()[0])
    source = nn.Linear(7, 5, device=device())
    zero.Init(source, enabled=source_is_sharded)
    tiled.copy_params_from(source)
    x = torch.ones(2, 7, device=device())
    engine = shardwise.initialize(model=tiled, config=config(3))[0]
    torch.testing.assert_close(engine(x), first(x))


@ranks.case()
def a_leaf_is_gathered_as_one():
    model, whole = build(Tiled), []
    marked, unmatched = utils.set_z3_leaf_modules_by_suffix(model, ["layers.1", "x"], raise_if_not_found=False)
    assert (marked, unmatched) == (utils.get_z3_leaf_modules(model), ["x"]) == ([model.layers[1]], ["x"])
    with pytest.raises(ValueError, match="'1'"):
        utils.set_z3_leaf_modules_by_name(model, ["layers.0", "1"])
    assert not utils.z3_leaf_module(model.layers[0])
    engine = shardwise.initialize(model=model, config=config(3))[0]
    states = lambda: {param.ds_status for param in model.layers[1].parameters()}  # noqa: E731
    model.layers[1][0].register_forward_pre_hook(lambda *_: whole.append(states()))
    train(engine, steps=[0])
    assert whole == [{zero.ZeroParamStatus.AVAILABLE}]


@ranks.case(stage=(0, 2, 3))
def gradients_are_updated_whole(stage):
    engine, x = start(stage), torch.ones(4, WIDTH, device=device())
    engine.backward(engine(x).sum())
    params = list(engine.parameters())
    before = [utils.safe_get_full_grad(param) for param in params]
    utils.safe_update_full_grad_vectorized(params[1:], lambda gradient, param: gradient.flip(0) * param.dim())
    expected = [before[0], *(gradient.flip(0) * gradient.dim() for gradient in before[1:])]
    torch.testing.assert_close([utils.safe_get_full_grad(param) for param in params], expected)


@ranks.case()
def the_accelerator_makes_tensors_and_hands_out_its_generator():
    accelerator = shardwise.get_accelerator()
    kinds = {"BFloat16": "bfloat16", "Byte": "uint8", "Double": "double", "Float": "float", "Half": "half"}
    for kind, dtype in (kinds | {"Int": "int", "Long": "long"}).items():
        tensor = getattr(accelerator, f"{kind}Tensor")([3])
        assert (tensor.tolist(), tensor.dtype, str(tensor.device)) == ([3], getattr(torch, dtype), device())
    generator = accelerator.default_generator(accelerator.current_device())
    state, drawn = generator.get_state(), torch.rand(2, device=device())
    accelerator.lazy_call(lambda: generator.set_state(state))
    assert drawn.equal(torch.rand(2, device=device()))
    with accelerator.stream(accelerator.Stream()):
        assert accelerator.current_stream() != accelerator.default_stream()
    assert accelerator.current_stream() == accelerator.default_stream()
    on_cpu = device() == "cpu"
    assert accelerator.is_synchronized_device() == on_cpu != accelerator.is_pinned(accelerator.pin_memory(drawn.cpu()))
    assert accelerator.memory_stats()["allocated_bytes.all.current"] > 0
    with OnDevice(torch.half, device()):
        assert str(nn.Linear(2, 2).weight.device) == device()


@ranks.case(stage=(1, 3))
def deterministic_mode_trains_to_the_same_weights(stage):
    expected = weights(train(start(stage)))
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    torch.backends.fp32_precision = "tf32"  # As Transformers sets it.
    torch.set_float32_matmul_precision("high")
    engine = start(stage, deterministic_mode=True)
    assert torch.get_float32_matmul_precision() == "highest" and not torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.conv.fp32_precision != "tf32"
    assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.allow_tf32
    torch.testing.assert_close(weights(train(engine)), expected, atol=0, rtol=0)  # Now new memory holds NaN.
    torch.use_deterministic_algorithms(False)


@ranks.case()
def the_collector_rests_until_the_last_such_engine_goes():
    first, second = (train(start(stage, disable_python_gc=True), steps=[0, 1]) for stage in (1, 3))
    first.collect_python_gc()
    train(first, steps=[2, 3])
    train(second, steps=[2, 3])
    assert first.collect_python_gc() == 0, "steps leave cycles, which nothing would free"
    if device() == "cpu":
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    first.destroy()
    first.destroy()
    assert not gc.isenabled()
    second.destroy()
    assert gc.isenabled()


@ranks.case()
def the_log_level_is_set_before_the_first_line():
    with logged(logging.INFO) as lines:
        engine = start(0, log_level=" Error", nebula={"enabled": True})
        utils.log_dist("hidden", [-1], logging.WARNING)
        utils.log_dist("100%", [1], logging.ERROR)
    assert (engine.log_level(), lines) == ("error", ["[Rank 1] 100%"] * rank_and_world()[0])
    with pytest.raises(AttributeError, match=r"engine\.curriculum_scheduler .*curriculum learning"):
        _ = engine.curriculum_scheduler


@ranks.case()
def a_patched_checkpoint_engine_is_named_and_client_state_is_found():
    engine = train(start(1), steps=[0])
    with common_folder() as folder, logged() as lines, mock.patch.object(TorchCheckpointEngine, "load", print):
        engine.save_checkpoint(folder, "one", {"meta": {"seed": 3}})
        assert engine.load_checkpoint(folder)[1]["meta"] == {"seed": 3}
        assert torch.load(get_model_state_files(folder / "one")[0])["meta"] == {"seed": 3}
    assert ["checkpoint_engine.load" in line for line in lines] == [True] * (rank_and_world()[0] == 0)


test_on_two_ranks = ranks.test()


@pytest.mark.slow
@pytest.mark.parametrize("forks", [False, True])
def test_a_checkpoint_in_compiled_code_replays_the_tracker(forks):
    tracker, x = checkpointing.get_cuda_rng_tracker(), torch.randn(64, device=device(), requires_grad=True)

    def block(x):
        with tracker.fork() if forks else torch.enable_grad():
            return nn.functional.dropout(x).sin()

    def gradient(call):
        checkpointing.model_parallel_cuda_manual_seed(5)
        return torch.autograd.grad(call(x).sum(), x)

    try:
        compiled = torch.compile(lambda x: checkpointing.checkpoint(block, x * 2), backend="aot_eager")
        torch.testing.assert_close(gradient(compiled), gradient(lambda x: block(x * 2)))
    finally:
        tracker.reset()


def test_tiles_of_layers_that_return_their_bias():
    class Apart(nn.Linear):
        def forward(self, x):
            return x @ self.weight.t(), self.bias

    plain, x = nn.Linear(5, 4), torch.randn(3, 5)
    tiled = zero.TiledLinearReturnBias(5, 4, True, 2, 3, input_is_already_split=True, linear_cls=Apart)
    tiled.copy_params_from(plain)
    torch.testing.assert_close(sum(tiled(x.split([3, 2], -1))), plain(x))
    with pytest.raises(ValueError, match="Split it into 2"):
        tiled([x])
    with pytest.raises(ValueError, match="has a bias"):
        tiled.copy_params_from(nn.Linear(5, 4, bias=False))
    with pytest.raises(RuntimeError, match="out_splits is 5"):
        zero.TiledLinear(5, 4, out_splits=5)


def test_on_device_nests_and_leaves_nothing_behind():
    def made():
        tensors = nn.Linear(2, 2).weight, torch.Tensor(2, 3), torch.full((1,), 2), torch.arange(2.0), torch.Tensor([1])
        return [f"{tensor.device} {str(tensor.dtype)[6:]}" for tensor in tensors]

    before, computed = made(), ["cpu float32"] * 2
    with pytest.raises(KeyError), OnDevice(torch.half):
        with OnDevice(torch.bfloat16, "cpu"), OnDevice(torch.half, enabled=False):
            assert made() == ["cpu bfloat16", "cpu bfloat16", "cpu int64", *computed]
        assert made() == ["meta float16", "meta float16", "meta int64", *computed]
        assert torch.zeros(1, device="cpu", requires_grad=True).is_leaf
        raise KeyError
    assert made() == before


@pytest.mark.slow
def test_on_device_survives_the_first_import_of_the_compiler():
    code = "import shardwise, torch\nwith shardwise.OnDevice(torch.half): import torch._dynamo"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
