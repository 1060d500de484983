"""A pickle names a class by its module, so each released class must stay where pickle looks for it."""

import subprocess
import sys
from importlib.util import find_spec

# The classes that public modules export or return, under the `__module__` with which they were released.
RELEASED = {
    "shardwise._config.findings": "ConfigError",
    "shardwise._config.models": "Config OffloadOptimizer OffloadParam",
    "shardwise._data": "RepeatingLoader",
    "shardwise._engine": "DeepSpeedEngine",
    "shardwise._labels": "ZeroParamStatus",
    "shardwise._offload.states": "OffloadDeviceEnum OffloadStateTypeEnum",
    "shardwise._optimizer": "ShardedOptimizer",
    "shardwise._plan.errors": "PlanError",
    "shardwise._plan.results": "Plan Row",
    "shardwise._schedules": "LRRangeTest OneCycle WarmupCosineLR WarmupDecayLR WarmupLR",
    "shardwise._shim._trl": "NoHooks",
    "shardwise.accelerator": "_Cpu _Cuda",
    "shardwise.lightning": "ShardwiseStrategy",
    "shardwise.ops.adagrad": "DeepSpeedCPUAdagrad",
    "shardwise.ops.adam": "DeepSpeedCPUAdam",
    "shardwise.ops.lion": "DeepSpeedCPULion",
    "shardwise.runtime.base_optimizer": "DeepSpeedOptimizer",
    "shardwise.zero": "DeepSpeedTensorOverride GatheredParameters Init",
    "shardwise_checkpoint._background": "Saving",
    "shardwise_checkpoint._export.weights": "LazyTensor",
    "shardwise_checkpoint._ranks": "Ranks",
    "shardwise_checkpoint._types": "Checkpoint CheckpointError NoCheckpoint Range Spec",
    "shardwise_comm._group": "Group",
    "shardwise_comm._sequencer": "Phase Registration Sequencer",
    "shardwise_comm._streams": "Work",
    "shardwise_comm._transport": "SharedRange Transport",
    "shardwise_comm._watch": "RankError",
    "shardwise_comm.simulation": "SimulatedGroup",
    "shardwise_compile_passes._analysis": "NodeBytes",
    "shardwise_compile_passes._backend": "Backend",
    "shardwise_compile_passes._plan": "Op Plan PlanError",
    "shardwise_compile_passes._profile": "MemoryProbe NodeProfile Profiler",
    "shardwise_compile_passes._runtime": "Runtime Weight",
    "shardwise_compile_passes._schedule": "Pass",
    "shardwise_kernels._rows": "AdagradRow AdamRow LambRow LionRow SgdRow",
    "shardwise_kernels._status": "Status",
    "shardwise_offload._activations": "OffloadActivations",
    "shardwise_offload._errors": "OffloadError",
    "shardwise_offload._host_memory": "HostMemory",
    "shardwise_offload._mover": "Mover",
    "shardwise_offload._optimizer": "OffloadedOptimizer",
    "shardwise_offload._stores": "FileStore HostStore Store",
    "shardwise_offload._transfer": "Transfer",
    "shardwise_offload._walk": "Window",
    "shardwise_precision._fused": "FusedOptimizer",
    "shardwise_precision._guard": "StepGuard Verdict",
    "shardwise_precision._optimizers": "FusedAdagrad FusedAdam FusedLamb FusedLion FusedSGD",
    "shardwise_precision._scaler": "LossScaler NonFiniteGradients",
    "shardwise_zero_partition._graph_access": "GraphAccess",
    "shardwise_zero_partition._layout": "Options",
    "shardwise_zero_partition._module_hooks": "_Hook",
    "shardwise_zero_partition._sharding": "Sharding",
    "shardwise_zero_partition._torch_update": "TorchUpdate",
    "shardwise_zero_partition._unit": "Segment Unit",
    "shardwise_zero_partition.stores": "Job Stores Transfer",
}
# In a new process, since whoever loads a pickle need not have imported the package.
LOAD = """
import pickle, sys
for path in sys.argv[1:]:
    module, name = path.split(":")
    found = pickle.loads(f"c{module}\\n{name}\\n.".encode())
    assert isinstance(found, type) and pickle.loads(pickle.dumps(found)) is found, path
    print(found.__name__.lstrip("_"))
"""


def test_pickle_finds_each_class_under_its_released_path():
    # From the lowest package up, so that none is found only because another has imported it.
    order = ["kernels", "comm", "offload", "precision", "checkpoint", "compile_passes", "zero_partition", ""]
    modules = sorted(RELEASED, key=lambda module: order.index(module.partition(".")[0].partition("_")[2]))
    paths = [(module, name) for module in modules for name in RELEASED[module].split()]
    if find_spec("lightning") is None:
        paths.remove(("shardwise.lightning", "ShardwiseStrategy"))
    command = [sys.executable, "-c", LOAD, *map(":".join, paths)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert run.stdout.split() == [name.lstrip("_") for _, name in paths]
