"""The engine's timers, monitor and loader, and its calls that reduce, hold back or coalesce gradients."""

import collections
import contextlib
import csv
import logging
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwise
from scenario import (
    Scenario,
    assert_same_weights,
    batch,
    build,
    common_folder,
    config,
    logged,
    rank_and_world,
    start,
    train,
    train_plain,
)
from shardwise.runtime.dataloader import DeepSpeedDataLoader
from shardwise.runtime.sparse_tensor import SparseTensor
from shardwise.utils.timer import SynchronizedWallClockTimer, ThroughputTimer, trim_mean
from shardwise_comm import _events, connect
from together import Together

ranks = Together((("deferred", 2), ("shared", 2), ("cuda", 2)))


class ThreePasses(Scenario):
    accumulate = 3


def backward(engine, index, dtype=torch.float32, **options):
    x = batch(rank_and_world()[0], index).to(engine.device, dtype)
    engine.backward(engine.module.loss(engine, x, 0, 0), **options)


@contextlib.contextmanager
def reductions():
    """Counts the collectives that reduce a unit's gradient, by unit."""
    counts = collections.Counter()
    kinds = ["reduce_scatter", "all_reduce", "all_reduce_mean"]
    stop = connect().events.subscribe(lambda event: counts.update([event.unit]), kinds, timed=False)
    yield counts
    stop()
    del counts[""]


class Uneven(ThreePasses):
    """Each rank leaves out another layer."""

    def forward(self, x, rank=0, step=0):
        for index, layer in enumerate(self.layers):
            x = x if index == (rank + step) % 3 else layer(x).tanh()
        return x


def coalesced_update(engine, step, dtype=torch.float32):
    """Returns how often each unit was reduced before the end of the block, and in all."""
    rank = dist.get_rank()
    with reductions() as counts:
        with engine.coalesce_grad_reduction():
            for index in range(3 * step, 3 * step + 3):
                x = batch(rank, index).to(engine.device, dtype)
                engine.backward(engine.module.loss(engine, x, rank, step))
            inside = dict(counts)
        engine.set_gradient_accumulation_boundary(True)
        engine.step()
    engine.set_gradient_accumulation_boundary(None)
    return inside, set(counts.values())


@ranks.case(stage=(0, 1, 2, 3))
def coalesced_passes_are_reduced_once(stage):
    engine = start(stage, ThreePasses)
    assert [coalesced_update(engine, step) for step in range(4)] == [({}, {1})] * 4
    assert_same_weights(engine, train_plain(build(ThreePasses)))


@ranks.case(stage=(2, 3))
def coalesced_and_plain_updates_take_turns_on_uneven_paths(stage):
    engine = start(stage, Uneven)
    for step in (0, 2):
        train(engine, [step])
        coalesced_update(engine, step + 1)
    assert_same_weights(engine, train_plain(build(Uneven)))


@ranks.case()
def coalesced_gradients_are_summed_in_their_own_dtype_and_survive_an_error():
    engine = start(2, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})
    bias = engine.module.layers[0].bias
    with pytest.raises(AssertionError, match="no_sync"), engine.coalesce_grad_reduction():
        for size in (1024, 1, 1):  # In bf16 the ones would be lost.
            engine.backward(size * bias.sum())
        for block in (engine.no_sync, engine.coalesce_grad_reduction):
            with pytest.raises(AssertionError, match="nested"), block():
                pass
        engine.step()
    assert shardwise.utils.safe_get_full_grad(bias).unique().item() == 1026


@ranks.case(then=("join", "block", "nothing"))
def a_rank_that_leaves_the_block_by_an_error_catches_up(then):
    engine = start(2, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})
    bias = engine.module.layers[0].bias
    with contextlib.suppress(KeyError), engine.coalesce_grad_reduction():
        engine.backward(bias.sum())
        if dist.get_rank():
            raise KeyError
        engine.backward(dist.get_world_size() * bias.sum())
    if then == "join":
        engine.join(), dist.barrier()
    with engine.coalesce_grad_reduction() if then == "block" else contextlib.nullcontext():
        engine.backward(bias.sum())
    assert shardwise.utils.safe_get_full_grad(bias).unique().item() == pytest.approx(3)


@ranks.case(way=("engine", "own", "none"))
def gradients_stay_local_while_the_allreduce_is_off(way):
    engine = start(0)
    engine.enable_backward_allreduce = False
    with logged() as lines:
        for step in range(4):
            with reductions() as counts:
                backward(engine, step)
            assert not counts
            if way == "engine":
                engine.buffered_allreduce_fallback()
            elif way == "own":
                engine.allreduce_no_retain([p.grad for p in engine.parameters()], None, numel_per_bucket=70)
            engine.step()
    assert_same_weights(engine, train_plain(build()))
    assert len(lines) == (way != "engine" and dist.get_rank() == 0)


@ranks.case(settings=({}, {"gradient_predivide_factor": 4.0}, {"prescale_gradients": True}))
def buckets_are_averaged(settings):
    engine, rank = start(0, **settings), dist.get_rank()

    def tensors(value):
        return [torch.full((2, 3), value, device=engine.device).t(), torch.tensor(value, device=engine.device).double()]

    given = tensors(rank + 1.0)
    assert engine.allreduce_bucket(given, None).tolist() == [1.5] * 7
    assert engine.allreduce_bucket(given, dist.group.WORLD, 1).tolist() == [3.0] * 7
    engine.buffered_allreduce_fallback(given)
    torch.testing.assert_close(given, tensors(1.5))
    assert [each.item() for each in engine.all_gather_scalar(torch.tensor(rank, device=engine.device), None)] == [0, 1]
    with pytest.raises(ValueError, match="grad is None"):
        engine.allreduce_and_copy([None], None)
    with pytest.raises(ValueError, match="multiply the loss"):
        engine.gradient_average = False


@ranks.case()
def sparse_gradients_are_averaged():
    engine, rows = start(0), torch.eye(3)[dist.get_rank()].diag()
    if engine.device.type != "cpu":
        pytest.skip("the simulated device has no sparse tensors")
    plain, wrapped = rows.to_sparse(1), SparseTensor(rows.to_sparse(1))
    engine.buffered_allreduce_fallback([plain, wrapped])
    for each in (plain, wrapped, wrapped.orig_dense_tensor):
        assert each.to_dense().diag().tolist() == [0.5, 0.5, 0]


@ranks.case()
def the_timers_sum_the_phases_on_every_rank():
    with logged(logging.ERROR):
        assert train(start(1)).get_wall_clock_timers() == {}
        engine, seconds = start(3, ThreePasses, wall_clock_breakdown=True, steps_per_print=100), collections.Counter()
        stop = connect().events.subscribe(lambda event: seconds.update({event.kind: event.seconds}))
        for step in range(2):
            seconds.clear()
            times = train(engine, [step]).get_wall_clock_timers()
        stop()
    for name, kind in {"fwd": "forward", "bwd": "backward", "step": "step", "step_microstep": "step"}.items():
        assert times[name] == pytest.approx(1000 * seconds[kind])
    assert times["bwd_inner"] + times["bwd_allreduce"] == pytest.approx(times["bwd"])
    assert 0 < times["fwd_microstep"] < times["fwd"]
    assert engine.timers("fwd").elapsed(reset=False) == 0
    backward(engine, 0)
    engine.timers("own").start()
    assert engine.timers("fwd").elapsed() > 0 and engine.timers("own").elapsed() > 0


@ranks.case()
def the_throughput_counts_from_the_start_and_the_loader_is_deepspeeds():
    data, model = [batch(0, index)[0] for index in range(24)], build()
    engine, _, loader, _ = shardwise.initialize(model=model, training_data=data, config=config(1))
    assert isinstance(loader, DeepSpeedDataLoader) and engine.training_data is data
    for x in loader:
        engine.backward(engine(x.to(engine.device)).sum())
        engine.step()
    timer = engine.tput_timer
    timer.update_epoch_count()
    assert (timer.epoch_count, timer.global_step_count, timer.micro_step_count) == (1, 3, 0)
    assert timer.avg_samples_per_sec() == pytest.approx(8 / timer.total_elapsed_time)
    assert engine.param_names[model.layers[1].bias] == "layers.1.bias"


@ranks.case()
def a_negative_local_rank_still_gives_each_rank_its_part_of_the_data():
    engine = start(0)
    engine.local_rank = -1  # As from LOCAL_RANK=-1.
    assert sum(map(len, engine.deepspeed_io(list(range(24))))) == 24 // dist.get_world_size()


@ranks.case()
def the_monitor_writes_a_scripts_metrics_beside_the_engines():
    assert not start(0).monitor.enabled
    with common_folder() as folder:
        engine = start(0, csv_monitor={"enabled": True, "output_path": str(folder), "job_name": "job"})
        assert engine.monitor.enabled
        engine.monitor.write_events([("Eval/my loss", torch.tensor(0.5), 3), ("Eval/my loss", 2, 4)])
        dist.barrier()
        with open(folder / "job/Eval_my_loss.csv") as file:
            assert list(csv.reader(file)) == [["step", "my loss"], ["3", "0.5"], ["4", "2"]]
        if dist.get_rank() == 0:
            with pytest.raises(TypeError, match="tag, one number, step"):
                engine.monitor.write_events(("loss", 1.0, 0))


test_on_ranks = ranks.test()


def test_a_wall_clock_timer_follows_the_clock(capsys):
    timers = SynchronizedWallClockTimer()
    with mock.patch.object(_events, "time", SimpleNamespace(perf_counter=iter([0, 1, 5, 8]).__next__)):
        timers("a").start()
        with pytest.raises(AssertionError, match="already"):
            timers("a").start()
        timers("a").stop()
        timers("a").start()
        assert (timers("a").elapsed(reset=False), timers("a").mean()) == (3000, 2000)
    timers.log(["a", "absent"], normalizer=2)
    assert capsys.readouterr().out == "[Rank 0] time (ms) | a: 2000.00\n"
    assert timers("a").elapsed_total() == 0
    assert trim_mean([9, 1, 2, 3, -50], 0.2) == 2


def test_a_pickled_timer_goes_on_by_itself():
    original = SynchronizedWallClockTimer()("a")
    twin = pickle.loads(pickle.dumps(original))
    twin.start()
    assert twin.elapsed() > 0 == original.elapsed()


def test_the_throughput_timer_leaves_out_the_first_updates():
    lines = []
    timer = ThroughputTimer(SimpleNamespace(enabled=True, synchronized=True), 12, 1, 2, logging_fn=lines.append)
    with mock.patch("shardwise._deepspeed.timer.time", SimpleNamespace(time=iter([1, 2, 4, 6]).__next__)):
        for index in range(4):
            assert timer.avg_samples_per_sec() == float("-inf")
            timer.start()
            timer.stop(global_step=index % 2)
    (line,) = lines
    assert line.startswith("epoch=0/micro_step=4/global_step=2, RunningAvgSamplesPerSec=4.0, ")


def test_a_sparse_tensor_sums_its_rows():
    dense = torch.tensor([[1.0, -1], [0, 0], [0, 2]])
    rows = SparseTensor(dense.to_sparse(1))
    rows.add(SparseTensor(dense))
    assert torch.equal(rows.to_dense(), 2 * dense) and rows.sparse_size() == (12, 6)
    with pytest.raises(ValueError, match="whole rows"):
        SparseTensor(dense.to_sparse())
