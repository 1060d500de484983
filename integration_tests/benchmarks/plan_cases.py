"""Models for the planner, and their peak of tensor memory on real ranks, as torch's allocator reports it."""

from __future__ import annotations

import bisect
import contextlib
import gc
import itertools
import logging
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import shardwise
import shardwise_comm._memory
import shardwise_parallel._collectives
from shardwise._core.settings import USABLE
from shardwise._deepspeed.config import load_config
from shardwise._deepspeed.planning import planner_for, with_choice
from shardwise._planner.candidates import Candidate
from shardwise._planner.hardware import Hardware
from shardwise._planner.sources import find_workload
from shardwise._planner.workload import turn_on_recomputation

LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA_8B = LLAMA_70B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 131072,
}

TRAITS = ("many words", "tied", "lora", "padded")
BF16 = {"bf16": {"enabled": True}}
AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
TENSOR = {"tensor_parallel": {"autotp_size": 2}}
SEQUENCE = {"sequence_parallel_size": 2}
EXPERTS = {"expert_parallel": {"enabled": True, "autoep_size": 2}}
PIPELINE = {"pipeline": {"stages": 2}, "gradient_accumulation_steps": 4}


class Encoder(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, width), nn.Linear(width, 1000)
        make = nn.TransformerEncoderLayer
        self.layers = nn.ModuleList(make(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(layers))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), ids.flatten())


def build(name: str, width: int, layers: int, tokens: int) -> tuple[nn.Module, Any]:
    """A model and the keywords of one micro-batch. The name is a family's, and any of the `TRAITS` after commas."""
    name, *traits = name.split(", ")
    assert set(traits) <= set(TRAITS)
    vocabulary = 8000 if "many words" in traits else 1000
    ids = torch.randint(1, vocabulary, (2, tokens // 2))
    if name == "encoder":
        return Encoder(width, layers), {"ids": ids}
    if name == "convolutions":
        blocks = [(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.ReLU()) for _ in range(layers)]
        model = nn.Sequential(nn.Conv2d(3, width, 1), *(nn.Sequential(*block) for block in blocks))
        return model, {"input": torch.randn(2, 3, 16, tokens // 16)}
    import transformers

    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 4, "vocab_size": vocabulary}
    if name != "gpt2":
        sizes |= {"intermediate_size": 3 * width, "num_key_value_heads": 2}
    elif torch.cuda.is_available():
        sizes |= {"attn_pdrop": 0.0}  # The simulated device has no fused attention with dropout.
    sizes |= {"num_local_experts": 4} if name == "mixtral" else {}
    sizes |= {"tie_word_embeddings": True} if name == "qwen3" or "tied" in traits else {}
    config = transformers.AutoConfig.for_model(name, bos_token_id=0, eos_token_id=0, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    inputs = {"input_ids": ids, "labels": ids}
    if "lora" in traits:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    if "padded" in traits:
        mask = torch.ones_like(ids)
        mask[0, tokens // 4 :] = 0
        inputs |= {"attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return model, inputs


def compare_all(cases: list[Any]) -> list[Any]:
    return [compare(*case) for case in cases]


def compare_all_budgets(cases: list[Any]) -> list[Any]:
    return [compare_budgets(*case) for case in cases]


def compare_budgets(
    name: str, sizes: tuple[int, int, int], settings: dict[str, Any], stage: int, shares: Iterable[float]
) -> list[tuple[int, int, str, str]]:
    """On each real rank, for memories that lie so far from the least that fits to what needs no savings.

    Returns:
        The predicted and the measured bytes, what the plan saves, and on the first rank what its config then saves.
    """
    logging.getLogger("shardwise").setLevel(logging.ERROR)
    group = shardwise_comm.connect()
    zero = {"offload_optimizer": {"device": "none"}, "offload_param": {"device": "none"}}
    config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "AdamW", "params": {}}, **settings}
    given = load_config({**config, "zero_optimization": zero}, world_size=None)
    workload = find_workload(*build(name, *sizes), 2, None)

    def row_in(memory: float, *, budgeted: bool = True) -> Any:
        hardware = Hardware(group.world_size, int(memory), on_host=group.device.type == "cpu")
        return planner_for(workload, given, hardware).row(Candidate(stage, budgeted=budgeted))

    least, most = (row_in(1, budgeted=budgeted).device_bytes / USABLE for budgeted in (True, False))
    results = []
    gc.freeze()
    for share in shares:
        row = row_in(least + share * (most - least))
        assert row.obstacle is None, row
        with mock.patch("shardwise._planner.budget.reports") as reports:
            peak, _ = measure_near(row.device_bytes, name, sizes, with_choice(given, row), False)
        chosen = "; ".join(dict.fromkeys(call.args[2] for call in reports.info.call_args_list))
        results.append((row.device_bytes, peak, str(row.savings), chosen))
    gc.unfreeze()
    return results


def compare(
    name: str,
    sizes: tuple[int, int, int],
    settings: dict[str, Any],
    recompute: bool = False,
    stages: Container[int] = range(4),
) -> list[Any]:
    """On each real rank: for each stage, (predicted, measured) bytes of memory and (predicted, counted) bytes sent."""
    logging.getLogger("shardwise").setLevel(logging.WARNING)
    group = shardwise_comm.connect()
    config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "AdamW", "params": {}}, **settings}
    zero = {"offload_optimizer": {"device": "none"}, "offload_param": {"device": "none"}}
    zero |= {"stage3_max_reuse_distance": 0, **config.get("zero_optimization", {})}
    model, inputs = build(name, *sizes)
    if recompute:
        turn_on_recomputation(model)
    given = load_config({**config, "zero_optimization": zero}, world_size=None)
    hardware = Hardware(group.world_size, 1 << 40, on_host=group.device.type == "cpu")
    planner = planner_for(find_workload(model, inputs, 2, None), given, hardware)
    results = []
    gc.freeze()  # Makes the collections below quick.
    for stage in (stage for stage in range(4) if stage in stages):
        row = planner.row(Candidate(stage))
        staged = {**config, "zero_optimization": {**zero, "stage": stage}}
        peak, sent = measure_near(row.device_bytes, name, sizes, staged, recompute)
        results.append(((row.device_bytes, peak), (row.sent_bytes, sent)))
    gc.unfreeze()
    return results


def measure_near(predicted: int, *args: Any) -> tuple[int, int]:
    """On a busy host the profiler can lose a buffer, and never adds one. So a peak that seems low is taken again."""
    vote = shardwise_comm.connect().transport.vote
    results = [measure(*args)]
    while len(results) < 3 and -vote([-max(results)[0]])[0] < predicted / 1.1:
        results.append(measure(*args))
    return max(results)


def measure(name: str, sizes: tuple[int, int, int], config: dict[str, Any], recompute: bool) -> tuple[int, int]:
    """The plan takes a model to be built off the device, so the peak is that from `initialize`'s return on."""
    group = shardwise_comm.connect()
    gc.collect()  # An earlier engine must not free its memory during this one's profile.
    group.pool.clear()
    with (_host_peak if group.device.type == "cpu" else _device_peak)() as peak:
        torch.manual_seed(0)  # Ranks that split a model need one batch.
        model, inputs = build(name, *sizes)
        if recompute:
            turn_on_recomputation(model)
        engine = shardwise.initialize(model=model, config=config)[0]
        dtype = next(model.parameters()).dtype
        inputs = {key: x.to(group.device, dtype if x.is_floating_point() else None) for key, x in inputs.items()}
        outputs: list[Any] = []
        # A budget counts on a loop that holds each output until the next. A pipeline's script gets none.
        if "memory_budget" in config.get("shardwise", {}) and not engine.pipeline_parallelism:
            model.register_forward_hook(lambda _, args, output: outputs.__setitem__(slice(None), [output]))
        for _ in range(3):
            with peak.step(), _counting(group) as sent:
                step(engine, inputs)
        engine.destroy()
        outputs.clear()
        del engine, model, inputs
        group.pool.clear()
        gc.collect()
    return peak.nbytes, sum(sent)


@contextlib.contextmanager
def _device_peak() -> Iterator[Any]:
    before = torch.cuda.memory_allocated()

    @contextlib.contextmanager
    def one_step() -> Iterator[None]:
        torch.cuda.reset_peak_memory_stats()
        yield
        peak.nbytes = max(peak.nbytes, torch.cuda.max_memory_allocated() - before)

    peak = types.SimpleNamespace(step=one_step, nbytes=0)
    yield peak


@contextlib.contextmanager
def _host_peak() -> Iterator[Any]:
    peak = types.SimpleNamespace(step=lambda: torch.autograd.profiler.record_function("a step"))
    # Off Linux, large buffers come from torch's allocator too instead of from mmap, so that the profiler sees them.
    elsewhere = mock.patch.object(shardwise_comm._memory, "sys", types.SimpleNamespace(platform="other"))
    with elsewhere, torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        yield peak
    events = profile.kineto_results.events()
    start = min(event.start_ns() for event in events if event.name() == "a step")
    changes = _allocations(profile.kineto_results.experimental_event_tree())
    levels = torch.tensor([nbytes for _, nbytes in changes]).cumsum(0)
    peak.nbytes = int(levels[bisect.bisect(changes, (start,)) :].max())


def _allocations(roots: list[Any]) -> list[tuple[int, int]]:
    """(time, bytes) in order, for a profile at whose end all is freed.

    The profiler misses a release on gloo's thread. Such a buffer would count for ever, so it counts for a moment.
    """
    events = list(roots)
    for event in events:
        events += event.children
    found = [(event.start_time_ns, event.extra_fields) for event in events if event.name == "[memory]"]
    changes = []
    unreleased = {}
    for time, fields in sorted(found, key=lambda each: each[0]):
        earlier = unreleased.pop(fields.ptr, None)
        if fields.alloc_size > 0:
            unreleased[fields.ptr] = (time + 1, -fields.alloc_size)
            changes += [earlier] if earlier else []
        if fields.alloc_size > 0 or earlier:
            changes.append((time, fields.alloc_size))
    return sorted([*changes, *unreleased.values()])


def step(engine: Any, inputs: dict[str, Any]) -> float:
    """One update, on copies of one micro-batch. Returns the loss."""
    if engine.pipeline_parallelism:
        return engine.train_batch(itertools.repeat(inputs)).item()
    for _ in range(engine.gradient_accumulation_steps()):
        loss = _loss(engine(**inputs))
        engine.backward(loss)
        engine.step()
    return loss.item()


@contextlib.contextmanager
def _counting(group: shardwise_comm.Group) -> Iterator[list[int]]:
    """The bytes that this rank sends in rings, to each peer of an all-to-all, and to the stages beside it."""
    sent = []
    passes = {"all_gather": 1, "reduce_scatter": 1, "all_to_all": 1, "all_reduce_mean": 2}
    run, transfer = shardwise_parallel._collectives._run, dist.batch_isend_irecv

    def of_sharding(event: shardwise_comm.Event) -> None:
        sent.append(passes[event.kind] * event.bytes * (event.world_size - 1) // event.world_size)

    def along_axis(collective: Any, axis: Any, *args: Any) -> None:
        if collective is dist.all_reduce:
            sent.append(2 * args[0].nbytes * (axis.size - 1) // axis.size)
        elif collective is dist.all_gather:
            sent.append(args[1].nbytes * (axis.size - 1))
        else:
            sent.append(args[1].nbytes - args[1].split(args[3])[axis.rank].nbytes)
        run(collective, axis, *args)

    def between_stages(transfers: list[Any]) -> Any:
        sent.extend(each.tensor.nbytes for each in transfers if each.op is dist.isend)
        return transfer(transfers)

    stop = group.events.subscribe(of_sharding, passes, timed=False)
    with (
        mock.patch.object(shardwise_parallel._collectives, "_run", along_axis),
        mock.patch.object(dist, "batch_isend_irecv", between_stages),
    ):
        yield sent
    stop()


def _loss(output: Any) -> torch.Tensor:
    return output.sum() if isinstance(output, torch.Tensor) else output.loss
