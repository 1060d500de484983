"""Put the communication of sharded training into torch.compile's graphs, and schedule it from a profile."""

from ._analysis import (
    base,
    bytes_in_flight,
    bytes_in_flight_csv,
    last_uses,
    real_uses,
    saved_activations,
    tensor_bytes,
    value_bytes,
    viewed,
)
from ._backend import Backend
from ._communication import gather_and_release, keep_gradients, prefetch, reduce_gradients, selective_gather
from ._debug import picture
from ._examples import materialize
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
from ._rewriting import TracedGraph
from ._runtime import Runtime, Weight
from ._schedule import Pass, compile_pass, graph_pass, read_schedule, run_passes
from ._torch_private import aliasing_operators, is_fake, real_tensors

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
    "TracedGraph",
    "UpdateProfile",
    "Weight",
    "aliasing_operators",
    "base",
    "bytes_in_flight",
    "bytes_in_flight_csv",
    "compile_pass",
    "free_activations",
    "gather_and_release",
    "graph_pass",
    "is_fake",
    "keep_gradients",
    "last_uses",
    "materialize",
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
    "real_tensors",
    "real_uses",
    "reduce_gradients",
    "run_passes",
    "saved_activations",
    "selective_gather",
    "tensor_bytes",
    "value_bytes",
    "viewed",
]
