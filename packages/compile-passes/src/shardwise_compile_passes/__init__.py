"""Put the communication of sharded training into torch.compile's graphs, and schedule it from a profile."""

from ._analysis import bytes_in_flight, bytes_in_flight_csv, last_uses, real_uses, saved_activations
from ._backend import Backend
from ._communication import gather_and_release, keep_gradients, prefetch, reduce_gradients, selective_gather
from ._debug import picture
from ._homes import offload_all_parameters, offload_parameters
from ._offloading import (
    free_activations,
    offload_activations,
    offload_all_activations,
    offload_all_states,
    offload_states,
    offload_states_sync,
)
from ._padding import pad_tensors
from ._plan import Op, Plan, PlanError, UpdateProfile
from ._profile import MemoryProbe, Profiler, Timer, merge_profiles, profile_graph
from ._runtime import Runtime, Weight
from ._schedule import Pass, compile_pass, read_schedule, run_passes

__all__ = [
    "Backend",
    "MemoryProbe",
    "Op",
    "Pass",
    "Plan",
    "PlanError",
    "Profiler",
    "Runtime",
    "Timer",
    "UpdateProfile",
    "Weight",
    "bytes_in_flight",
    "bytes_in_flight_csv",
    "compile_pass",
    "free_activations",
    "gather_and_release",
    "keep_gradients",
    "last_uses",
    "merge_profiles",
    "offload_activations",
    "offload_all_activations",
    "offload_all_parameters",
    "offload_all_states",
    "offload_parameters",
    "offload_states",
    "offload_states_sync",
    "pad_tensors",
    "picture",
    "prefetch",
    "profile_graph",
    "read_schedule",
    "real_uses",
    "reduce_gradients",
    "run_passes",
    "saved_activations",
    "selective_gather",
]
