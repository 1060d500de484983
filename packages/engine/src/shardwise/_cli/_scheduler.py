"""Find this process's place among the tasks that srun or mpirun started."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from shardwise._cli._usage import UsageError

# Rank, size, local rank and local size, for Open MPI, MVAPICH, and MPICH or Intel MPI.
_MPI = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class Task:
    """One of several copies of the launcher."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    node: int
    nodes: int
    master_addr: str | None = None
    port: int | None = None
    threads: int | None = None

    @property
    def is_a_rank(self) -> bool:
        """Whether there is a task for each rank, and not one for each node."""
        return self.size > self.nodes


def find_task(env: Mapping[str, str]) -> Task | None:
    # MPI comes first: in an allocation, mpirun starts its daemons with srun, and tasks inherit the daemon's variables.
    for names in _MPI:
        if all(name in env for name in names):
            rank, size, local_rank, local_size = (_number(env, name) for name in names)
            if size < 2:
                return None
            nodes = -(-size // max(local_size, 1))  # MPI does not number its hosts, so take them to be alike.
            address = _address(env, nodes, "SLURM_JOB_NODELIST")
            return Task(rank, size, local_rank, local_size, rank * nodes // size, nodes, address, _port(env, 0))
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, yet runs once. Only srun sets the step's variables.
    if "SLURM_STEP_NUM_TASKS" not in env or _number(env, "SLURM_STEP_NUM_TASKS") < 2:
        return None
    node, tasks = _number(env, "SLURM_NODEID"), _tasks_per_node(env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if node >= len(tasks):
        raise UsageError(f"SLURM_STEP_TASKS_PER_NODE has no entry for node {node}: give --num_nodes and --node_rank")
    return Task(
        rank=_number(env, "SLURM_PROCID"),
        size=_number(env, "SLURM_STEP_NUM_TASKS"),
        local_rank=_number(env, "SLURM_LOCALID"),
        local_size=tasks[node],
        node=node,
        nodes=len(tasks),
        master_addr=_address(env, len(tasks), "SLURM_STEP_NODELIST"),
        port=_port(env, _number(env, "SLURM_STEP_ID")),
        threads=_number(env, "SLURM_CPUS_PER_TASK") if "SLURM_CPUS_PER_TASK" in env else None,
    )


def allocated_nodes(env: Mapping[str, str]) -> int:
    """The nodes that a batch script has at its disposal."""
    if "SLURM_JOB_NUM_NODES" not in env or "SLURM_STEP_NUM_TASKS" in env:
        return 1
    return _number(env, "SLURM_JOB_NUM_NODES")


def _number(env: Mapping[str, str], name: str) -> int:
    if not re.fullmatch(r"[0-9]+", env.get(name, "")):
        raise UsageError(f"{name} should be a number, not {env.get(name)!r}: correct it, or give --node_rank")
    return int(env[name])


def _tasks_per_node(text: str) -> list[int]:
    """Slurm writes 4, 4, 4, 2 as `4(x3),2`."""
    return [int(tasks) for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def _address(env: Mapping[str, str], nodes: int, node_list: str) -> str | None:
    if nodes == 1:
        return "127.0.0.1"
    # The first host of `rack[1-2]-gpu[07,09-12],login` has the first number of each bracket.
    first = re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", env.get(node_list, "")).partition(",")[0]
    return env.get("MASTER_ADDR") or first or None


def _port(env: Mapping[str, str], step: int) -> int | None:
    if env.get("MASTER_PORT"):
        if not 0 < (port := _number(env, "MASTER_PORT")) < 2**16:
            raise UsageError(f"MASTER_PORT is {port}: set it to a port from 1 to 65535")
        return port
    if "SLURM_JOB_ID" not in env:
        return None
    # Jobs and steps that share a node must not meet on one port. These lie below the ports that Linux hands out.
    return 20000 + (_number(env, "SLURM_JOB_ID") + 997 * step) % 9000
