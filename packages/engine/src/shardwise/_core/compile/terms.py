"""What messages about compiling call things."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The words that the user wrote. The defaults name the fields of `Compile`, and an adapter gives its own."""

    scheduling: str = "Compile.schedule_communication"
    turn_on_scheduling: str = "Compile(schedule_communication=True)"
    turn_on_offloaded_parameters: str = "offloaded parameters"
    compile_options: str = "torch.compile's arguments"
    gather_pass: str = "gather_and_release"
    memory_budget: str = "Compile.memory_budget"
    symmetric_memory: str = "Compile.symmetric_memory"
    offload_optimizer: str = "Compile.offload_optimizer"
    offload_activations: str = "Compile.offload_activations"
