"""Make a rank of a script that mpirun or srun started with no launcher, or refuse to train alone."""

from __future__ import annotations

import logging
import os

import torch

from shardwise._scheduler import mpi, slurm
from shardwise._scheduler.task import SchedulerError, number

logger = logging.getLogger("shardwise")


def adopt_mpi_task(seconds: float, *, needs_address: bool, use_job_port: bool) -> None:
    """Set torchrun's variables from mpirun's, unless a launcher has set them or WORLD_SIZE=1 asks to train alone."""
    if "RANK" in os.environ or os.environ.get("WORLD_SIZE") == "1":
        return
    for warning in mpi.binding_warnings(os.environ):
        logger.warning("%s", warning)
    task = mpi.find_task(os.environ, seconds)
    if task is None:
        return
    if task.master_addr is None and needs_address:
        raise SchedulerError(
            "mpirun's tasks are on several hosts, and its process manager cannot be asked which. "
            "Set MASTER_ADDR to the host of rank 0 in every task: mpirun -x MASTER_ADDR=HOST, or -genv with MPICH."
        )
    gpus = torch.cuda.device_count()
    for warning in task.gpu_warnings(gpus):
        logger.warning("%s", warning)
    os.environ.update(task.variables(gpus))
    if task.master_addr:
        os.environ["MASTER_ADDR"] = task.master_addr
    if task.port and (use_job_port or "MASTER_PORT" in os.environ):
        os.environ["MASTER_PORT"] = str(task.port)


def refuse_lone_tasks() -> None:
    """Raise if this is one of several tasks, and nothing has made them the ranks of one job."""
    if "WORLD_SIZE" in os.environ:
        return
    if tasks := mpi.task_count(os.environ):
        cure = "Use `mpirun shardwise run train.py`, or leave auto_mpi_discovery on"
    elif "SLURM_STEP_NUM_TASKS" in os.environ:
        tasks = slurm.task_count(os.environ)
        cure = "Use `srun shardwise run train.py`"
    else:
        tasks = number(os.environ, "PMI_SIZE") if os.environ.get("PMI_SIZE") else 1
        cure = "This MPI's variables are not known: set RANK, LOCAL_RANK, WORLD_SIZE and MASTER_ADDR in each"
    if tasks > 1:
        raise SchedulerError(
            f"{tasks} tasks were started, and each would train alone. {cure}. If they are meant to, set WORLD_SIZE=1."
        )
