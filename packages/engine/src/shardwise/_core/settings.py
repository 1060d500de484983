"""All that a trainer can be told, as frozen values. `shard` makes them of keywords, and the adapter of a config."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Literal

import torch

from shardwise_zero_partition import Options

OptimizerStateForm = Literal["fp32", "bf16", "8bit"]
MasterForm = Literal["split", "fp32", "none"]
MemoryBudget = int | Literal["min", "auto"]  # Bytes of one device, as few as can be, or what is free.
USABLE = 0.9  # Of a device's memory. The rest is for its context, NCCL's buffers and the allocator's gaps.


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """How the loss is scaled, so that fp16 gradients neither vanish nor overflow."""

    initial: float = 2.0**16  # The scale of the first step.
    dynamic: bool = True  # Whether the scale falls after overflows, and rises without them.
    window: int = 1000  # Good steps after which a dynamic scale doubles.
    hysteresis: int = 2  # Overflows after which it halves.
    consecutive_hysteresis: bool = False  # Count only overflows that follow one another.
    minimum: float = 1.0  # The lowest that a dynamic scale may fall.


@dataclass(frozen=True, kw_only=True)
class Precision:
    """What goes beyond the dtypes of weights and gradients, which are in `Settings.sharding`."""

    buffer_dtype: torch.dtype | None = None
    input_dtype: torch.dtype | None = None  # Floating-point inputs of the model are cast to this.
    autocast: torch.dtype | None = None  # The forward pass runs under torch.autocast with this.
    loss_scale: LossScale | None = None
    optimizer_state: OptimizerStateForm = "fp32"  # Of a fused update's moments.
    master_weights: MasterForm = "split"  # "split" keeps only the 16 bits that a bf16 weight lacks, if it is fused.

    @property
    def needs_kernels(self) -> bool:
        """Whether it asks for a form of state that only a fused update has."""
        return self.optimizer_state != "fp32" or self.master_weights == "none"


@dataclass(frozen=True, kw_only=True)
class Offload:
    """A place off the device."""

    device: Literal["cpu", "nvme"]  # Host memory, or files on a disk.
    path: str | None = None  # The folder for "nvme".
    pin_memory: bool = False  # Lock host memory in place, so that a GPU copies it in the background.


@dataclass(frozen=True, kw_only=True)
class Offloading:
    """Where state is kept for the whole run, and how it travels. None keeps it on the device."""

    optimizer: Offload | None = None  # The place of the masters, the optimizer's state and the reduced gradients.
    optimizer_ratio: float = 1.0  # The share of the optimizer's state that is offloaded.
    parameters: Offload | None = None  # Only sharded parameters are offloaded.
    parameters_in_memory: int = 0  # Elements that stay in host memory, of parameters that would go to the disk.
    window: int = 0  # The most elements that an update stages at a time. 0 leaves it to the stores.
    buffer_count: int = 4  # The most windows that are in memory at one time.
    pin_buffers: bool = False  # Whether the buffers that stage transfers are pinned.
    pipeline_read: bool = True  # Read the next window while one is updated.
    pipeline_write: bool = True  # Write the previous window while one is updated.
    block_size: int | None = None  # The bytes in one read or write of the disk.
    queue_depth: int | None = None  # Reads and writes in flight, for each of the `threads`.
    threads: int | None = None  # Multiplied by `queue_depth`, it gives the number of threads for the disk.
    update_in_backward: bool = False  # The host updates during the last backward pass, in spare memory.
    update_threads: int = 0  # For that update. 0 is torch's number.


@dataclass(frozen=True, kw_only=True)
class Step:
    """The optimizer step."""

    max_norm: float = 0.0  # Clip the gradients to this norm. 0 does not clip.
    skip_non_finite: bool = False  # Skip a step whose gradients are not finite. A loss scale always does.
    element_wise: bool = False  # The caller vouches that an unknown optimizer updates each element by itself.
    cuda_graph: bool = False  # Replay a fused update as one CUDA graph.


@dataclass(frozen=True, kw_only=True)
class Compile:
    """What a compiled model's passes may do. docs/compile.md has the details."""

    schedule_communication: bool = True  # Whether passes place the gathers and reductions, or hooks as in eager mode.
    memory_budget: int = 0  # The bytes that the passes may fill on a rank. 0 takes most of what is free.
    free_activations: bool = False  # Free a large saved activation right after its last use.
    free_activation_threshold: int = 10 << 20  # The bytes from which an activation counts as large.
    offload_activations: bool = False  # Keep on the host the saved activations that the budget has no room for.
    pin_activations: bool = True  # Whether that host memory is pinned.
    offload_optimizer: bool = False  # Keep on the host the optimizer state that the budget has no room for.
    offload_parameters: bool = False  # Keep the shards of stage 3 weights on the host.
    double_buffer: bool = True  # Fill one gradient buffer while another is reduced.
    symmetric_memory: bool = False  # Gather through torch's symmetric memory, on the GPUs of one host.
    debug_log: bool = False  # Write graphs, plans and pictures into `compile_log/`.
    sync_before_reduce: bool = False  # For debugging, wait for the device and all collectives before a reduction.
    sync_after_reduce: bool = False  # The same after a reduction.
    sync_before_all_gather: bool = False  # The same before a gather.
    sync_after_all_gather: bool = False  # The same after a gather.


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """How checkpoints are saved and loaded. docs/checkpoints.md has the details."""

    background: bool = False  # A save returns once the state is copied, and is written by a thread.
    keep_last: int = 0  # How many of the newest checkpoints a save leaves in the folder. 0 keeps all.
    node_local: bool = False  # Each host has a folder of its own.
    allow_pickle: bool = False  # Load saved objects that could run code.
    load_masters: bool = True  # Whether weights come from the fp32 masters, where a checkpoint has them.
    save_on_signal: str | os.PathLike[str] | bool = False
    """On SIGTERM or SIGUSR1, all ranks save in this folder and exit. With True they only agree to stop."""


@dataclass(frozen=True, kw_only=True)
class Wandb:
    """The Weights & Biases run that gets the metrics."""

    project: str
    team: str | None = None
    group: str | None = None


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    """What is measured, logged and written. docs/monitoring.md has the details."""

    log_every: int | None = None  # Steps between progress lines.
    timings: bool = False  # Log the time in forward, backward and step.
    memory: bool = False  # Log the memory in use after each of those.
    tensorboard: str | None = None  # A folder or a URL.
    csv: str | None = None  # A folder.
    wandb: Wandb | None = None  # Send the metrics to Weights & Biases too.
    peak_tflops: float | None = None  # Of one device, for the MFU. By default its data sheet's, if that is known.
    profile: str | os.PathLike[str] | None = None  # The page of a run report, for which every rank measures.
    profile_after: int = 0  # The step after which that begins.
    profile_steps: int = 5  # How many it times.

    @property
    def writes_metrics(self) -> bool:
        return any(output is not None for output in (self.tensorboard, self.csv, self.wandb))


@dataclass(frozen=True, kw_only=True)
class Settings:
    sharding: Options = field(default_factory=Options)
    precision: Precision = field(default_factory=Precision)
    offload: Offloading = field(default_factory=Offloading)
    step: Step = field(default_factory=Step)
    compile: Compile = field(default_factory=Compile)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    telemetry: Telemetry = field(default_factory=Telemetry)
    memory_budget: MemoryBudget | None = None  # The planner's `Budget` keeps it.
