"""The engine's timers, monitor, reductions, loaders and accessors."""

import csv
import tempfile
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.dataloader import DeepSpeedDataLoader, RepeatingLoader
from deepspeed.runtime.sparse_tensor import SparseTensor
from deepspeed.utils import safe_get_full_fp32_param, timer


def start(stage=0, arguments=None, **settings):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "Adam", "params": {"lr": 0.02, "eps": 0.05, "torch_adam": True}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        "gradient_clipping": 0.0,
        **settings,
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config, **arguments or {})


def backward(engine, index):
    x = torch.randn(2, 6, generator=torch.Generator().manual_seed(10 * index + dist.get_rank()))
    engine.backward(engine(x).square().mean())


def weights(engine):
    if engine.zero_optimization_stage() == 0:
        return [param.detach().clone() for param in engine.parameters()]
    return [safe_get_full_fp32_param(param).detach().clone() for param in engine.parameters()]


def case_accessors():
    def make_scheduler(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 1)

    fp16 = {"enabled": False, "initial_scale_power": 7, "loss_scale_window": 9, "hysteresis": 3, "min_loss_scale": 2}
    engine, *_ = start(0, {"lr_scheduler": make_scheduler}, fp16=fp16, dataloader_drop_last=True)
    calls = "dump_state initial_dynamic_scale dynamic_loss_scale_args memory_breakdown dataloader_drop_last"
    values = "gradient_average enable_backward_allreduce training_data has_moe_layers pipeline_parallelism"
    return {
        **{name: getattr(engine, name)() for name in [*calls.split(), "zero_hpz_partition_size"]},
        **{name: getattr(engine, name) for name in values.split()},
        "scheduler": engine.client_lr_scheduler is make_scheduler,
        "names": [engine.param_names[param] for param in engine.parameters()],
    }


def case_buckets():
    engine, *_ = start(gradient_predivide_factor=2.0)
    group = engine.data_parallel_group

    def tensors():
        return [torch.arange(6.0).view(2, 3) * (1 + dist.get_rank()), torch.tensor([3.0 - dist.get_rank()])]

    copied, split, mixed, alone = tensors(), tensors(), [*tensors(), tensors()[0].bfloat16()], tensors()[:1]
    engine.allreduce_and_copy(copied, group, 4)
    engine.allreduce_no_retain(split, group, numel_per_bucket=2)
    engine.buffered_allreduce_fallback(mixed, elements_per_buffer=3)
    engine.allreduce_bucket(alone, group)
    gathered = engine.all_gather_scalar(torch.tensor([dist.get_rank() + 5]), group)
    return [engine.allreduce_bucket(tensors(), group), copied, split, mixed, alone, gathered]


def case_reducing_by_hand():
    engine, *_ = start()
    engine.enable_backward_allreduce = False
    seen = []
    for step in range(2):
        backward(engine, step)
        seen.append(engine.module[0].weight.grad.clone())
        engine.allreduce_gradients()
        seen.append(engine.module[0].weight.grad.clone())
        engine.step()
    return [seen, weights(engine)]


def case_coalescing():
    found = []
    for stage in (1, 2, 3):
        engine, *_ = start(stage)
        for step in range(2):
            with engine.coalesce_grad_reduction():
                for index in range(3):
                    backward(engine, 3 * step + index)
            engine.step()
        found.append(weights(engine))
    return found


def case_timers():
    engine, *_ = start(1, wall_clock_breakdown=True, gradient_accumulation_steps=2)
    rows = []
    for index in range(7):
        backward(engine, index)
        engine.step()
        meter = engine.tput_timer
        rows.append([meter.micro_step_count, meter.global_step_count, meter.total_elapsed_time > 0, meter.batch_size])
        if index == 2:
            meter.update_epoch_count()
    times = engine.get_wall_clock_timers()
    timers = timer.SynchronizedWallClockTimer()
    timers("own").start()
    timers("own").stop()
    own = [timers("own").elapsed(reset=False) == timers("own").mean(), list(timers.get_mean(["own", "absent"]))]
    off = timer.ThroughputTimer(SimpleNamespace(enabled=False, synchronized=False), None)
    off.start()
    constants = {name: value for name, value in vars(timer).items() if name.endswith(("_TIMER", "_EPSILON"))}
    trimmed = float(timer.trim_mean([4, 1, 90, 2, 3], 0.2))
    return [rows, sorted(times), times["fwd"] > 0, own, [off.started, off.batch_size], constants, trimmed]


def case_monitor():
    with tempfile.TemporaryDirectory() as folder:
        engine, *_ = start(csv_monitor={"enabled": True, "output_path": folder, "job_name": "job"})
        engine.monitor.write_events([("Test/a b", 0.25, 4), ("count", 3, 4), ("Test/a b", 0.5, 8)])
        files = {path.name: list(csv.reader(path.read_text().splitlines())) for path in Path(folder).rglob("*.csv")}
    return [engine.monitor.enabled, files]


def case_loaders():
    data = torch.utils.data.TensorDataset(torch.arange(11))
    engine, _, loader, _ = start(0, {"training_data": data})
    own = DeepSpeedDataLoader(data, 4, False, 0, None, num_local_io_workers=0, dataloader_drop_last=True)
    endless = RepeatingLoader([1, 2])
    facts = [isinstance(loader, DeepSpeedDataLoader), engine.training_data is data, len(loader), loader.len, len(own)]
    return [facts, list(own), [next(endless) for _ in range(5)]]


def case_sparse_tensor():
    rows = SparseTensor(torch.sparse_coo_tensor([[3, 1, 3]], torch.arange(6.0).view(3, 2), (5, 2)))
    rows.add(SparseTensor(torch.ones(5, 2).to_sparse(1)))
    return [
        rows.indices,
        rows.values,
        rows.dense_size,
        rows.sparse_size(),
        rows.to_coo_tensor().to_dense(),
        rows.type(),
    ]
