"""The optimizer that `initialize` returns."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._core import trainers
from shardwise._core.settings import Settings, Step
from shardwise._core.trainer import Trainer
from shardwise._deepspeed.building import make_trainer_alone
from shardwise._deepspeed.config import Config
from shardwise._deepspeed.model import EngineModel
from shardwise._deepspeed.offload_calls import OffloadCalls
from shardwise._deepspeed.shim._trl import NoHooks
from shardwise._deepspeed.taken_over import LiveState, own_methods
from shardwise._deepspeed.tensor_access import state_device
from shardwise_zero_partition import FusedUpdate


class DeepSpeedOptimizer(Optimizer):
    """The class by which libraries recognise the optimizer that `initialize` returns."""

    @property
    def parameter_offload(self) -> NoHooks:
        """For TRL, which looks here for the hooks of stage 3."""
        return NoHooks()


class ShardedOptimizer(OffloadCalls, DeepSpeedOptimizer):
    """Shares `param_groups` with the optimizer that it wraps, so an edit to either reaches the update.

    Public attributes that it lacks, such as the `eval` of a schedule-free optimizer, are those of the wrapped one.
    """

    _is_alone = False  # Whether it was built without an engine.

    def __init__(self, trainer: Trainer, config: Config) -> None:
        self._start(trainer, config)

    def _start_alone(
        self,
        optimizer: Optimizer,
        names: Mapping[Tensor, str],
        settings: Settings,
        mpu: Any,
        max_norm: float,
        process_group: Any = None,
    ) -> None:
        if isinstance(optimizer, Optimizer) and trainers.find(optimizer) is not None:
            raise TypeError("This optimizer is wrapped already. Build a new one on the model's parameters.")
        step = Step(max_norm=_checked_norm(max_norm), skip_non_finite=True)
        trainer = make_trainer_alone(optimizer, names, dataclasses.replace(settings, step=step), mpu, process_group)
        trainer.close_with(self)
        self._is_alone = True
        vars(self).update(mpu=mpu, dp_process_group=process_group)
        self._start(trainer, Config())

    def _start(self, trainer: Trainer, config: Config) -> None:
        assert isinstance(trainer.model, EngineModel)
        self._trainer = trainer
        self._model = trainer.model
        self._config = config
        self._updater = trainer.require_updater()
        self._is_stepping = False
        self.optimizer = self._updater.optimizer
        self.overflow = False
        # The base class's constructor would make groups of its own; this sets up its hooks alone.
        self.__setstate__({"defaults": self.optimizer.defaults})
        self._live_state = LiveState(trainer)
        trainer.on_close(self._live_state.close)
        self._take_over()
        trainers.register(self, trainer)
        trainers.register(self.optimizer, trainer)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "optimizer" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if not is_ours and "_live_state" in vars(self) and hasattr(self.optimizer, name):
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self._live_state.current()

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state
        self._live_state.current()

    @property
    def loss_scale(self) -> float:
        return self._updater.loss_scale

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        if not 0 < scale < math.inf:
            raise ValueError(f"The loss scale must be positive and finite, not {scale}.")
        self._updater.guard.scaler.scale = float(scale)

    cur_scale = loss_scale

    @property
    def clip_grad(self) -> float:
        """The greatest norm of the gradients, or 0. It may be assigned, on every rank."""
        return self._updater.guard.max_norm

    @clip_grad.setter
    def clip_grad(self, max_norm: float) -> None:
        self._updater.guard.max_norm = _checked_norm(max_norm)

    @property
    def _global_grad_norm(self) -> float:
        """Megatron's forks read it."""
        return self._trainer.grad_norm or 0.0

    @property
    def loss_scaler(self) -> ShardedOptimizer:
        """Scripts read `loss_scaler.cur_scale` and `loss_scaler.loss_scale`."""
        return self

    @property
    def dynamic_loss_scale(self) -> bool:
        return self._updater.guard.scaler.dynamic

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train further parameters of the model, with settings of their own.

        Raises:
            ValueError: The model did not have them at `initialize`, the group newly marks them as experts, or they
                are slices and the optimizer needs whole tensors. The group is then not added.
        """
        if param_group.get("moe") or param_group.get("process_group") is not None:
            given = param_group["params"]
            param_group["params"] = [given] if isinstance(given, Tensor) else list(given)
            if not all(param in self._trainer.model.experts for param in param_group["params"]):
                raise ValueError(
                    "This group marks experts, but initialize has already made its parameters alike on all ranks. "
                    "Mark them before initialize, with allreduce = False and a group_name."
                )
        count = len(self.param_groups)
        self.optimizer.add_param_group(param_group)
        try:
            self._updater.update.segments()
        except ValueError:
            del self.param_groups[count:]
            raise

    def override_loss_scale(self, loss_scale: float) -> None:
        """Use this scale from now on, and let no overflow change it. Call it between steps, on every rank."""
        self.loss_scale = loss_scale
        self._updater.guard.scaler.dynamic = False

    def backward(
        self, loss: Tensor, create_graph: bool = False, retain_graph: bool | None = None, **options: Any
    ) -> None:
        """Run backward on the loss times the loss scale. Unlike `engine.backward`, it does not divide the loss."""
        self._trainer.backward(loss, create_graph=create_graph, retain_graph=retain_graph, **options)

    def check_overflow(self, partition_gradients: bool = True) -> None:
        """Set `overflow` to whether any rank's gradients so far are not finite. Every rank must call it.

        Args:
            partition_gradients: Either value looks at all gradients.
        """
        self._collect_gradients()
        self._model.finish_gradients("optimizer.check_overflow()", step_follows=False)
        self.overflow = not math.isfinite(self._updater.update.sum_of_squares())

    def get_hp_param_device(self, param: Tensor, optim_state_key: str | None = None) -> torch.device | None:
        """Where a parameter's fp32 master is, or one of its states. That is the CPU for a disk, and None if frozen.

        Raises:
            ValueError: The parameter is no engine's, or has no such state.
        """
        return state_device(param, optim_state_key) if param.requires_grad else None

    def refresh_fp32_params(self) -> None:
        """Make the masters of the weights. A step does so anyway, wherever a weight has been edited."""
        self._model.masters.take_weights()

    def update_lp_params(self) -> None:
        """Set the weights from masters that were edited through `param._hp_mapping`. Every rank must call it."""
        self._model.masters.write_weights("optimizer.update_lp_params()")

    def quantize_nontrainable_params(self) -> None:
        """Warn of frozen weights that travel unrounded: `initialize` has already chosen which are quantised."""
        key = "zero_quantized_nontrainable_weights"
        exact = [unit for unit in self._model.units if unit.policy.shards_parameters and not unit.storage.wire.weights]
        frozen = [each.name for unit in exact for each in unit.segments if not each.param.requires_grad]
        if not getattr(self._config.zero_optimization, key):
            self._trainer.warn(f"quantize_nontrainable_params has no effect without {key}.")
        elif frozen:
            self._trainer.warn(
                f"quantize_nontrainable_params leaves {len(frozen)} frozen weight(s) unrounded, such as {frozen[0]}. "
                "Only those that are frozen before initialize are quantised; zero_quantized_weights covers all."
            )

    def destroy(self) -> None:
        """Free the state and the gradients. Below stage 3 it leaves a plain model."""
        self._trainer.close()
        self._model.restore(self._trainer.module)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Throw away the gradients of this optimizer's parameters."""
        self._updater.zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update from the gradients so far, unless any rank's are not finite. Scripts call `engine.step()` instead.

        Args:
            closure: It is called first, with gradients enabled.

        Returns:
            What the closure returned, or None.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        self._live_state.current()
        self._trainer.require_updater()
        self._collect_gradients()
        self._model.release_held()
        self._model.masters.apply_edits()
        self._is_stepping = True
        try:
            self.overflow = self._trainer.step().skipped
        finally:
            self._is_stepping = False
        self._model.masters.follow()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the state. It communicates nothing."""
        self._live_state.current()
        self._model.masters.apply_edits()
        return self._trainer.optimizer_state_dict()

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        load_optimizer_states: bool = True,
        load_from_fp32_weights: bool = True,
    ) -> None:
        """Load the optimizer's state.

        Args:
            state_dict: This rank's state dict, a list of all ranks' from any layout, or a plain torch optimizer's.
            load_optimizer_states: Whether to load the moments, the groups' settings and the loss scale.
            load_from_fp32_weights: Whether to load the fp32 masters.

        Raises:
            ValueError: It is of another optimizer or other groups, or lacks this rank's part.
        """
        self._live_state.let_go()
        self._trainer.load_optimizer_state_dict(
            state_dict, states=load_optimizer_states, masters=load_from_fp32_weights
        )
        self._model.masters.follow(keeps_edits=False)

    def _collect_gradients(self) -> None:
        """Called before the gradients are used, for a subclass that leaves them in `.grad`."""

    def _parameter_groups(self) -> list[list[Tensor]]:
        return [[segment.param for segment in group] for group in self._model.masters.groups()]

    def _take_over(self) -> None:
        """Until the trainer closes, the wrapped optimizer refuses to step alone and answers for the sharded state."""
        hook = self.optimizer.register_step_pre_hook(_weakly(self._refuse_direct_step))
        attributes = vars(self.optimizer)
        redirected: dict[str, Callable[..., Any]] = {}
        if isinstance(self._updater.update, FusedUpdate):  # Its own state dict would be empty.
            redirected["zero_grad"] = _weakly(self.zero_grad)
            redirected["state_dict"] = _weakly(self.state_dict)
            redirected["load_state_dict"] = _weakly(self.load_state_dict)
        else:
            redirected.update(own_methods(self._trainer))
        attributes.update(redirected)

        def give_back() -> None:
            hook.remove()
            for name in redirected:
                attributes.pop(name, None)

        self._trainer.on_close(give_back)

    def _refuse_direct_step(self, *_: Any) -> None:
        if not self._is_stepping:
            if self._is_alone:
                raise RuntimeError(f"{type(self).__name__} holds this optimizer's gradients. Call its step() instead.")
            raise RuntimeError("The engine holds this optimizer's gradients. Call engine.step(), not optimizer.step().")


def _checked_norm(max_norm: float) -> float:
    if not max_norm >= 0:
        raise ValueError(f"clip_grad must be positive, or 0 for no clipping, not {max_norm}.")
    return float(max_norm)


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """So that the caller's optimizer does not keep a dropped engine's state alive."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any, **kwargs: Any) -> Any:
        return None if (target := reference()) is None else target(*args, **kwargs)

    return call
