"""A validated config under the attribute names of DeepSpeed's config classes, for scripts that read their settings.

A key that is not written shows DeepSpeed's default. No engine reads these objects.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any, ClassVar, TypeVar

import torch.distributed as dist
from pydantic import BaseModel

from shardwise._deepspeed import missing
from shardwise._deepspeed.config import Config, load_config
from shardwise._deepspeed.config.keys import RULES
from shardwise._deepspeed.config.loading import Source, checkpointing_section, written_values
from shardwise._deepspeed.offload_calls import OffloadDeviceEnum
from shardwise._deepspeed.parallel import sequence_size

_S = TypeVar("_S", bound="_Section")

# Attributes that have the names of their keys.
_SAME_NAMES = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
    *("steps_per_print", "dump_state", "wall_clock_breakdown", "memory_breakdown", "dataloader_drop_last"),
    *("communication_data_type", "prescale_gradients", "gradient_predivide_factor", "zero_allow_untested_optimizer"),
    *("disable_python_gc", "deterministic_mode", "log_level"),
)
# Of the keys that `Config` has no field for, or another default. Any other such key is a flag that is off.
_DEFAULTS: Mapping[str, Any] = MappingProxyType(
    {
        **{
            f"zero_optimization.{name}": True
            for name in (
                *("contiguous_gradients", "reduce_scatter", "use_multi_rank_bucket_allreduce", "allgather_partitions"),
                *("compute_grad_norm", "ignore_unused_parameters", "memory_efficient_linear", "override_module_apply"),
                *("offload_param.pin_memory", "offload_optimizer.pin_memory"),
            )
        },
        "zero_optimization.module_granularity_threshold": 0,
        "zero_optimization.offload_param.buffer_count": 5,
        "zero_optimization.offload_param.buffer_size": 10**8,
        "zero_optimization.offload_param.max_in_cpu": 10**9,
        "zero_optimization.offload_optimizer.pipeline_read": False,
        "zero_optimization.offload_optimizer.pipeline_write": False,
        "bf16.check_grad_overflow": True,
    }
)


class ZeroStageEnum(int, enum.Enum):
    """The stages, each named for the last thing that it shards."""

    disabled = 0
    optimizer_states = 1
    gradients = 2
    weights = 3
    max_stage = weights


class _Section(SimpleNamespace):
    _path: ClassVar[str]

    def __init__(self, **keys: Any) -> None:
        """Takes the keys of the section, in any of their spellings.

        Raises:
            ConfigError: A key is unknown, or its value is not valid.
        """
        data = {name: value.model_dump() if isinstance(value, _Section) else value for name, value in keys.items()}
        for name in reversed(self._path.split(".")):
            data = {name: data}
        self._fill(load_config({**data, "shardwise": {"strict": True}}, world_size=None))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(missing.explain(type(self).__name__, name))

    def model_dump(self) -> dict[str, Any]:
        """The section as a dict."""
        values = vars(self)
        return {name: value.model_dump() if isinstance(value, _Section) else value for name, value in values.items()}

    def _fill(self, config: Config) -> None:
        model: BaseModel = functools.reduce(getattr, self._path.split("."), config)
        written = written_values(config, self._path)
        for path, rule in RULES.items():
            parent, _, name = path.rpartition(".")
            if parent != self._path or rule.kind is dict:
                continue
            if name in model.model_fields_set:
                value = getattr(model, name)
            else:
                value = written.get(name, _DEFAULTS.get(path, getattr(model, name, False)))
            setattr(self, name, value)


def _view(kind: type[_S], config: Config) -> _S:
    section = kind.__new__(kind)
    section._fill(config)  # noqa: SLF001 (it is this module's)
    return section


class _OffloadSection(_Section):
    def _fill(self, config: Config) -> None:
        super()._fill(config)
        self.device: OffloadDeviceEnum = OffloadDeviceEnum(self.device)
        self.nvme_path: Path | None = Path(self.nvme_path) if self.nvme_path else None


class DeepSpeedZeroOffloadParamConfig(_OffloadSection):
    """The section `zero_optimization.offload_param`."""

    _path = "zero_optimization.offload_param"


class DeepSpeedZeroOffloadOptimizerConfig(_OffloadSection):
    """The section `zero_optimization.offload_optimizer`."""

    _path = "zero_optimization.offload_optimizer"

    @property
    def pipeline(self) -> bool:
        return bool(self.pipeline_read or self.pipeline_write)


class DeepSpeedZeroConfig(_Section):
    """The section `zero_optimization`. Attributes have no "stage3_" in front, and an absent offload section is None."""

    _path = "zero_optimization"

    def _fill(self, config: Config) -> None:
        super()._fill(config)
        zero = config.zero_optimization
        self.stage = ZeroStageEnum(zero.stage)
        if "overlap_comm" not in zero.model_fields_set:
            self.overlap_comm = zero.stage == 3
        for name, kind in (
            ("offload_param", DeepSpeedZeroOffloadParamConfig),
            ("offload_optimizer", DeepSpeedZeroOffloadOptimizerConfig),
        ):
            setattr(self, name, _view(kind, config) if name in zero.model_fields_set else None)


class DeepSpeedFP16Config(_Section):
    """The section `fp16`."""

    _path = "fp16"


class DeepSpeedBF16Config(_Section):
    """The section `bf16`."""

    _path = "bf16"


def get_float16_config(param_dict: Mapping[str, Any]) -> DeepSpeedFP16Config:
    """Validate a whole config, and return its `fp16` section."""
    return _view(DeepSpeedFP16Config, load_config(param_dict, world_size=None))


def get_bfloat16_config(param_dict: Mapping[str, Any]) -> DeepSpeedBF16Config:
    """Validate a whole config, and return its `bf16` section."""
    return _view(DeepSpeedBF16Config, load_config(param_dict, world_size=None))


class DeepSpeedConfig:
    """A whole config, validated as `initialize` would, with its batch sizes inferred.

    Args:
        config: A dict, or the path of a JSON file.
        mpu: It gives the number of data-parallel ranks. By default all are, or one until torch.distributed runs.
        mesh_device: A `DeviceMesh`, whose axis "data_parallel" gives that number if there is no `mpu`.

    Raises:
        ConfigError: The config is not valid.
    """

    def __init__(self, config: Source, mpu: Any = None, mesh_device: Any = None) -> None:
        self.global_rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = _data_parallel_size(mpu, mesh_device)
        checked = load_config(config, world_size=self.world_size)
        self._param_dict = config if isinstance(config, dict) else checked.raw
        vars(self).update({name: getattr(checked, name) for name in _SAME_NAMES})

        self.zero_config = _view(DeepSpeedZeroConfig, checked)
        self.zero_optimization_stage = self.zero_config.stage
        self.zero_enabled = self.zero_optimization_stage > 0
        self.float16_config = _view(DeepSpeedFP16Config, checked)
        self.bfloat16_config = _view(DeepSpeedBF16Config, checked)
        self.torch_autocast_enabled = checked.torch_autocast.enabled
        self.torch_autocast_dtype = checked.torch_autocast.dtype
        for name in ("grad_accum_dtype", "param_dtype", "buffer_dtype"):  # As they are written.
            setattr(self, name, (checked.raw.get("data_types") or {}).get(name))

        self.optimizer_name = checked.optimizer_name
        self.optimizer_params = self._written_params(checked, "optimizer")
        self.scheduler_name = checked.scheduler.type if checked.scheduler else None
        self.scheduler_params = self._written_params(checked, "scheduler")

        self.load_universal_checkpoint = checked.checkpoint.load_universal
        self.use_node_local_storage = checked.checkpoint.use_node_local_storage
        self.compile_config = checked.compile
        self.monitor_config = SimpleNamespace(
            tensorboard=checked.tensorboard,
            csv_monitor=checked.csv_monitor,
            wandb=checked.wandb,
            enabled=checked.tensorboard.enabled or checked.csv_monitor.enabled or checked.wandb.enabled,
        )
        self.flops_profiler_config = checked.flops_profiler
        self.comms_config = SimpleNamespace(
            comms_logger=checked.comms_logger, comms_logger_enabled=checked.comms_logger.enabled
        )
        unset = dict.fromkeys(RULES["activation_checkpointing"].members, False) | {"number_checkpoints": None}
        self.activation_checkpointing_config = SimpleNamespace(**unset | checkpointing_section(checked.raw))
        # A config with any other value of these is refused.
        self.gradient_allreduce_op = "mean"
        self.managed_gradient_accumulation = True

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(missing.explain("DeepSpeedConfig", name))

    @staticmethod
    def _written_params(config: Config, section: str) -> dict[str, Any] | None:
        params: dict[str, Any] | None = config.raw[section].get("params") if getattr(config, section) else None
        return params


def _data_parallel_size(mpu: Any, mesh_device: Any) -> int:
    if not dist.is_initialized():
        return 1
    if hasattr(mpu, "get_data_parallel_world_size"):
        return int(mpu.get_data_parallel_world_size())
    if mpu is None and mesh_device is not None:
        return int(mesh_device["data_parallel"].size())
    return dist.get_world_size() // sequence_size(mpu)
