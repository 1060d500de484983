"""The small helpers: config objects, random states, tiles, leaves, the launcher's parsing, comm and the accelerator."""

import contextlib
import enum
import gc
import io
import logging
import random
import tempfile
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import numpy as np
import torch
from deepspeed import comm
from deepspeed.launcher import runner
from deepspeed.utils.zero_to_fp32 import get_model_state_files
from torch import nn


def initialize(model, stage, **keys):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "Adam", "params": {"lr": 0.1, "eps": 0.1, "torch_adam": True}},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000},
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config | keys)[0]


def read(holder, names):
    values = {name: getattr(holder, name) for name in names.split()}
    for name, value in values.items():
        if isinstance(value, enum.Enum):
            values[name] = value.value
        elif isinstance(value, torch.dtype | Path):
            values[name] = str(value)
        elif isinstance(value, int | float):  # DeepSpeed has a subclass of int.
            values[name] = float(value)
    return values


def case_config_objects():
    zero = {"stage": 3, "stage3_max_live_parameters": 5e3, "reduce_scatter": False, "offload_optimizer": {}}
    full = {
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.5, "betas": [0.5, 0.6]}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 3}},
        "fp16": {"enabled": True, "hysteresis": 3},
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": zero | {"offload_param": {"device": "nvme", "nvme_path": "/disk", "buffer_count": 2}},
        "activation_checkpointing": {"cpu_checkpointing": True},
        "log_level": "error",
    }
    found = []
    for keys in ({}, full):
        config = deepspeed.DeepSpeedConfig({"train_batch_size": 8, **keys})
        sections = {
            None: "global_rank world_size train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps "
            "gradient_clipping steps_per_print zero_enabled zero_optimization_stage optimizer_name optimizer_params "
            "scheduler_name scheduler_params communication_data_type grad_accum_dtype torch_autocast_enabled log_level "
            "disable_python_gc deterministic_mode wall_clock_breakdown prescale_gradients gradient_predivide_factor",
            "zero_config": "stage overlap_comm reduce_scatter contiguous_gradients reduce_bucket_size sub_group_size "
            "max_live_parameters prefetch_bucket_size param_persistence_threshold zero_hpz_partition_size "
            "gather_16bit_weights_on_model_save round_robin_gradients ignore_unused_parameters zero_quantized_weights",
            "float16_config": "enabled loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale",
            "bfloat16_config": "enabled immediate_grad_update check_grad_overflow",
            "activation_checkpointing_config": "cpu_checkpointing partition_activations number_checkpoints",
        }
        found += [read(getattr(config, name) if name else config, names) for name, names in sections.items()]
    zero = config.zero_config
    found.append(read(zero.offload_param, "device nvme_path buffer_count buffer_size max_in_cpu pin_memory"))
    return [*found, read(zero.offload_optimizer, "device nvme_path buffer_count pin_memory pipeline ratio")]


def case_random_states_in_a_checkpoint():
    checkpointing = deepspeed.checkpointing
    mpu = SimpleNamespace(
        get_tensor_model_parallel_rank=comm.get_rank,
        get_tensor_model_parallel_world_size=lambda: 2,
        get_tensor_model_parallel_group=lambda: None,
        get_data_parallel_rank=lambda: 0,
    )
    checkpointing.configure(mpu)
    layer, x = nn.Linear(6, 6), torch.randn(4, 6, requires_grad=True)
    checkpointing.model_parallel_cuda_manual_seed(11)

    def block(x):
        with checkpointing.get_cuda_rng_tracker().fork():
            x = nn.functional.dropout(layer(x))
        return nn.functional.dropout(x)

    checkpointing.checkpoint(block, checkpointing.checkpoint(block, x)).square().sum().backward()
    return x.grad, layer.weight.grad, block(x).detach(), list(checkpointing.get_cuda_rng_tracker().get_states())


def case_tiles_train_at_stage_3():
    tiled = deepspeed.zero.TiledLinear(7, 5, in_splits=3, out_splits=2)
    found = [{name: value.clone() for name, value in tiled.state_dict().items()}, tiled.in_parts, tiled.out_parts]
    engine = initialize(tiled, 3)
    tiled.copy_params_from(nn.Linear(7, 5))
    x = torch.randn(2, 7) + comm.get_rank()
    for _ in range(2):
        engine.backward(engine(x).square().mean())
        engine.step()
        with deepspeed.zero.unwrap_model_for_generation(engine) as whole, torch.no_grad():
            found.append(whole(x))
    is_zero_param = deepspeed.runtime.zero.utils.is_zero_param
    return found, [is_zero_param(value) for value in (tiled.linears[0][0].weight, x, None)]


def case_gradients_updated_together():
    found = []
    for stage in (2, 3):
        # Even sizes: at stage 3 DeepSpeed fails on a parameter that it has padded.
        engine = initialize(nn.Linear(4, 2), stage, bf16={"enabled": True})
        engine.backward(engine(torch.ones(2, 4, dtype=torch.bfloat16) + comm.get_rank()).sum())
        params = list(engine.parameters())
        deepspeed.utils.safe_update_full_grad_vectorized(params, lambda gradient, param: gradient.cumsum(0))
        found += [deepspeed.utils.safe_get_full_grad(param).float() for param in params]
    return found


def case_leaves_and_dotted_names():
    from deepspeed.compression.helper import recursive_getattr, recursive_setattr

    utils = deepspeed.utils
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1), nn.ReLU()), nn.Linear(1, 1))
    recursive_setattr(model, "0.1", nn.Tanh())
    results = [
        utils.set_z3_leaf_modules_by_suffix(model, ["1", ".1", "x"], raise_if_not_found=False),
        utils.set_z3_leaf_modules_by_name(model, ["1"], flag=False),
        (utils.get_z3_leaf_modules(model), utils.z3_leaf_module(recursive_getattr(model, "0.1"))),
    ]
    return repr(results)


def case_on_device():
    with deepspeed.OnDevice(dtype=torch.half, device="meta"):
        made = [*nn.BatchNorm1d(2).state_dict().values(), nn.Linear(2, 3).weight, torch.Tensor(2, 3), torch.rand(1)]
        made += [torch.zeros(1, device="cpu", dtype=torch.double), torch.arange(2.0), torch.full((1,), 0.5)]
    return [f"{tensor.device} {tensor.dtype} {tensor.shape}" for tensor in made]


def case_files():
    from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

    constants, engine = deepspeed.checkpoint.constants, TorchCheckpointEngine()
    with tempfile.TemporaryDirectory() as folder:
        for rank in (10, 2):
            state = {constants.ZERO_STAGE: rank, constants.PARAM_SHAPES: range(rank)}
            engine.save(state, f"{folder}/{constants.ZERO_FILE_PREFIX}{rank}{constants.MODEL_FILE_SUFFIX}")
        files = get_model_state_files(folder)
        found = [(Path(file).name, repr(engine.load(file, map_location="cpu"))) for file in files]
        Path(folder, "hosts").write_text("# Two hosts\nb slots=3\n\na slots=2\n")
        pool = runner.fetch_hostfile(f"{folder}/hosts")
    for include, exclude in (("", ""), ("a@b:2,0", ""), ("", "a@b:1")):
        found.append(list(runner.parse_inclusion_exclusion(pool, include, exclude).items()))
    return found, list(pool.items()), runner.EXPORT_ENVS, runner.DLTS_HOSTFILE, deepspeed.version


def case_comm():
    rank, received = comm.get_rank(), torch.empty(2)
    operations = [comm.P2POp(comm.isend, torch.ones(2) * rank, 1 - rank), comm.P2POp(comm.irecv, received, 1 - rank)]
    for request in comm.batch_isend_irecv(operations):
        request.wait()
    return received, comm.get_all_ranks_from_group(comm.new_group([0, 1]))


def case_accelerator_and_seeds():
    accelerator = deepspeed.accelerator.real_accelerator.get_accelerator()
    deepspeed.runtime.utils.set_random_seed(2**40 + 3)
    found = [random.random(), float(np.random.rand()), torch.rand(2), accelerator.default_generator(0).initial_seed()]
    for kind in ("BFloat16", "Byte", "Double", "Float", "Half", "Int", "Long"):
        found.append(getattr(accelerator, f"{kind}Tensor")([1, 2]))
    accelerator.lazy_call(lambda: found.append("called"))
    questions = accelerator.is_synchronized_device(), accelerator.is_pinned(torch.ones(1))
    return found, questions, sorted(accelerator.memory_stats())


def case_logging_and_the_collector():
    lines, handler, level = [], logging.Handler(), deepspeed.logger.level
    engine = initialize(nn.Linear(2, 2), 0, log_level="ERROR", disable_python_gc=True)
    found = [deepspeed.logger.level, gc.isenabled()]
    engine.destroy()
    handler.emit = lambda record: lines.append(record.getMessage())
    deepspeed.logger.addHandler(handler)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for ranks in (None, [1], [-1]):
            deepspeed.log_dist(f"to {ranks}", ranks, level=logging.ERROR)
            deepspeed.log_dist("too low", ranks)
            deepspeed.utils.logging.print_dist(f"to {ranks}", ranks)
    deepspeed.logger.removeHandler(handler)
    deepspeed.utils.set_log_level_from_string(logging.getLevelName(level))
    return found, gc.isenabled(), lines, printed.getvalue()
