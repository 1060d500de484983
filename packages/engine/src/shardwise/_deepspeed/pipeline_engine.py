"""The engine of a model whose layers are shared out among stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise._core._torch_private import map_tensors, tensors_in
from shardwise._core.micro_batches import LossFunction, call_with, go_backward, loss_in, on_device, own_generators
from shardwise._deepspeed.config import Config
from shardwise._deepspeed.data import RepeatingLoader
from shardwise._deepspeed.engine import DeepSpeedEngine
from shardwise._deepspeed.pipe.module import PipelineError, PipelineModule
from shardwise_comm import Group
from shardwise_parallel import PlannedStage, Stage, explained, stage_of


class PipelineEngine(DeepSpeedEngine):
    """Made by `initialize`, for a `PipelineModule` or for a config with `pipeline.stages`.

    Attributes:
        agg_train_loss: What `train_batch` has last returned.
        dp_group_loss: The same for this pipeline's own micro-batches.
        total_loss: The sum of those micro-batches' losses. Only the last stage has it.
        prev_stage: `stage_id` less one, so -1 on the first.
        next_stage: `stage_id` plus one, also on the last.
    """

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        group: Group,
        mpu: Any,
        optimizer: Any,
        model_parameters: Iterable[Any] | None,
        lr_scheduler: Any,
    ) -> None:
        if isinstance(model, PipelineModule):
            parameters = list(model.parameters() if model_parameters is None else model_parameters)
            model_parameters = parameters or [{"params": []}]  # A stage may have nothing to train.
            model.synchronize_tied_weights()
            if interval := config.pipeline.activation_checkpoint_interval:
                model.set_checkpoint_interval(interval)
        super().__init__(model, config, group, mpu, optimizer, model_parameters, lr_scheduler)
        stage = stage_of(model)
        assert stage is not None
        self._stage = stage
        self.pipeline_parallelism = True
        self.grid = mpu
        self.num_stages = stage.axis.size
        self.stage_id = stage.axis.rank
        self.prev_stage = self.stage_id - 1
        self.next_stage = self.stage_id + 1
        self.is_pipe_parallel = self.num_stages > 1
        self.is_data_parallel = self.dp_world_size > 1
        self.is_model_parallel = self.mp_world_size > self.num_stages
        self.data_iterator: Iterator[Any] | None = None
        self.batch_fn: Callable[[Any], Any] | None = None
        self.agg_train_loss: Tensor | None = None
        self.dp_group_loss: Tensor | None = None
        self.total_loss: Tensor | None = None
        self.agg_additional_losses: dict[str, Tensor] | None = None
        self._warn_of_idle_settings()

    @property
    def micro_batches(self) -> int:
        return self.gradient_accumulation_steps()

    @property
    def micro_batch_size(self) -> int:
        return self.train_micro_batch_size_per_gpu()

    def is_first_stage(self) -> bool:
        return self._stage.is_first

    def is_last_stage(self) -> bool:
        return self._stage.is_last

    def get_pipeline_parallel_rank(self) -> int:
        return self.stage_id

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        """What `train_batch` reads when it is given nothing."""
        self.training_dataloader = loader
        self.data_iterator = iter(loader)

    def set_dataiterator(self, iterator: Iterator[Any] | None) -> None:
        """Likewise."""
        self.data_iterator = iterator

    def set_batch_fn(self, fn: Callable[[Any], Any] | None) -> None:
        """Have each micro-batch pass through a function. On a rank that has no data, it gets None."""
        self.batch_fn = fn

    def reset_activation_shape(self) -> None:
        """Nothing needs it, since every activation travels with its shape."""

    def set_has_attention_mask(self, value: bool) -> None:
        """Nothing needs it, since a tensor of any dtype travels as it is."""

    def get_additional_losses(self) -> dict[str, Tensor] | None:
        """The means of the module's, over the last `train_batch`."""
        return self.agg_additional_losses

    def train_batch(self, data_iter: Iterator[Any] | None = None, *, loss_fn: LossFunction | None = None) -> Tensor:
        """Run the micro-batches of one update through the stages, and make the update. Every rank must call it.

        Args:
            data_iter: The micro-batches. By default the last iterator that was given, or else `training_data`'s.
            loss_fn: With it, a micro-batch is (inputs, labels), and it gets the model's output and the labels. By
                default a `PipelineModule`'s own. Any other model is called with the micro-batch, and gives its loss.

        Returns:
            The mean loss of all data-parallel ranks, on every rank.

        Raises:
            StopIteration: On every stage, when the data has run out. The next call completes the update.
        """
        if not torch.is_grad_enabled():
            raise PipelineError("train_batch() was called with gradients turned off. Use eval_batch().")
        self._require_optimizer("train_batch")
        if data_iter is not None:
            self.data_iterator = _checked(data_iter)
        elif self.data_iterator is None and self.training_dataloader is not None:
            self.data_iterator = RepeatingLoader(self.training_dataloader)
        accumulation = self._accumulation
        count = max(accumulation.steps - accumulation.since_update, 1)
        self._trainer.mesh.everyone.sequencer.meet("train_batch()", count)
        self.train()
        results: list[dict[str | None, Tensor]] = []
        first = accumulation.micro_steps
        numbers = iter(range(count))

        def forward(received: Any) -> Any:
            inputs, labels = self._read(self.data_iterator, loss_fn)
            with own_generators(self._trainer, torch.initial_seed(), first + next(numbers)):
                output = self._run_stage(inputs, received)
                if not self.is_last_stage():
                    return output
                loss = self._loss(output, labels, loss_fn)
            if not isinstance(loss, Tensor) or loss.shape.numel() != 1:
                raise PipelineError("The last stage gives no loss of one element. Pass labels, or a loss_fn.")
            others = self.module.get_additional_losses() if isinstance(self.module, PipelineModule) else None
            results.append(map_tensors(Tensor.detach, {None: loss.reshape(()), **(others or {})}))
            return loss

        def backward(loss: Tensor) -> None:
            is_last = accumulation.micro_steps - first == count - 1
            go_backward(self._trainer, loss, divisor=accumulation.steps, is_last=is_last)
            if not is_last:
                self._end_micro_batch(updates=False)

        if self._stage.train(count, forward, backward) < count:
            raise StopIteration
        own = _mean(results) if self.is_last_stage() else None
        own, means = self._stage.from_last((own, self._over_data(own)))
        self.dp_group_loss = own[None]
        self.total_loss = own[None] * count if self.is_last_stage() else None
        loss: Tensor = means.pop(None)
        self.agg_train_loss = loss
        self.agg_additional_losses = means or None
        self._trainer.observer.note_loss(loss)
        self._end_micro_batch(updates=True)
        return loss

    def eval_batch(
        self,
        data_iter: Iterator[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
        *,
        loss_fn: LossFunction | None = None,
    ) -> Any:
        """Run micro-batches through the stages, in evaluation mode and without gradients. Every rank must call it.

        Args:
            data_iter: The micro-batches.
            return_logits: Also return the model's output for the last micro-batch. Only the last stage has it.
            compute_loss: False gives the model's outputs in place of the losses, on the last stage alone.
            reduce_output: "avg" gives the mean over the micro-batches of all data-parallel ranks, and None a list of
                this pipeline's.
            bcast_loss: False leaves the loss on the last stage, and gives None elsewhere.
            num_micro_batches: By default, as many as an update has.
            loss_fn: As for `train_batch`.

        Raises:
            StopIteration: On every stage, when the data has run out.
        """
        if reduce_output is not None and str(reduce_output).lower() != "avg":
            raise NotImplementedError(f'reduce_output is {reduce_output!r}. Choose "avg" or None.')
        count = self.micro_batches if num_micro_batches is None else num_micro_batches
        if count < 1:
            raise ValueError(f"num_micro_batches is {count}, and must be at least 1.")
        data = None if data_iter is None else _checked(data_iter)
        self._trainer.mesh.everyone.sequencer.meet("eval_batch()", count)
        self.eval()
        results = []
        output = None

        def forward(received: Any) -> Any:
            nonlocal output
            output = None
            inputs, labels = self._read(data, loss_fn)
            output = self._run_stage(inputs, received)
            if self.is_last_stage():
                results.append(self._loss(output, labels, loss_fn) if compute_loss else output)
            return output

        if self._stage.evaluate(count, forward) < count:
            raise StopIteration
        result = None
        if self.is_last_stage():
            result = results if reduce_output is None else self._over_data(_mean(results))
        if compute_loss and (bcast_loss or self.monitor.enabled):
            result = self._stage.from_last(result)
            if isinstance(result, Tensor):
                self.monitor.write_events([("Train/Samples/eval_loss", result.mean(), self.global_samples)])
        return (result, output if self.is_last_stage() else None) if return_logits else result

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model on one stage after another. Every stage must make the call, and gets the output."""
        self._require_whole_calls("forward")
        return super().forward(*args, **kwargs)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        self._require_whole_calls("backward")
        return super().backward(loss, retain_graph, scale_wrt_gas)

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        self._require_whole_calls("step")
        super().step(lr_kwargs)

    def _build_optimizer(self, given: Any, parameters: list[Any]) -> Any:
        optimizer = super()._build_optimizer(given, parameters)
        if optimizer is not None and isinstance(self.module, PipelineModule):
            Stage.remove_from(optimizer, self.module.absent_parameters())
        return optimizer

    def _warn_of_idle_settings(self) -> None:
        section = self._config.pipeline
        warn = self._trainer.warn
        if not isinstance(self.module, PipelineModule):
            if section.activation_checkpoint_interval:
                warn("pipeline.activation_checkpoint_interval has no effect. Turn on the model's own checkpointing.")
        elif section.stages not in (1, self.num_stages) or section.partition != "best":
            warn("pipeline.stages and pipeline.partition have no effect, as the PipelineModule has placed its layers.")

    def _require_whole_calls(self, call: str) -> None:
        if isinstance(self.module, PipelineModule):
            raise PipelineError(f"A PipelineModule's engine has no {call}(). Use train_batch() or eval_batch().")

    def _read(self, data: Iterator[Any] | None, loss_fn: LossFunction | None) -> tuple[Any, Any]:
        """The inputs and the labels of a micro-batch, where this stage needs them."""
        if isinstance(self._stage, PlannedStage):
            return (self._next_batch(data), None) if loss_fn is None else self._next_pair(data)
        return self._next_pair(data) if self.is_first_stage() or self.is_last_stage() else (None, None)

    def _run_stage(self, inputs: Any, received: Any) -> Any:
        if not isinstance(self._stage, PlannedStage):
            return super().forward(on_device(inputs, self.device, copy=True) if self.is_first_stage() else received)
        return call_with(super().forward, inputs, self._trainer, received)

    def _next_batch(self, data: Iterator[Any] | None) -> Any:
        batch = None if data is None else next(data)
        batch = batch if self.batch_fn is None else self.batch_fn(batch)
        if batch is None:
            raise PipelineError(
                f"Stage {self.stage_id} has no data. Pass an iterator, or give training_data to initialize. A "
                "PipelineModule reads it on its first and last stage, and any other model on all."
            )
        return batch

    def _next_pair(self, data: Iterator[Any] | None) -> tuple[Any, Any]:
        batch = self._next_batch(data)
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise PipelineError(f"A micro-batch must be a pair (inputs, labels), and is a {type(batch).__name__}.")
        return batch[0], batch[1]

    def _loss(self, output: Any, labels: Any, loss_fn: LossFunction | None) -> Any:
        if isinstance(self.module, PipelineModule):
            loss_fn = loss_fn or self.module.loss_fn
        elif loss_fn is None and (output := loss_in(output)) is None:
            raise PipelineError("The model gives no loss of one element. Put labels in the batch, or pass loss_fn.")
        return output if loss_fn is None else loss_fn(output, on_device(labels, self.device))

    def _end_micro_batch(self, *, updates: bool) -> None:
        forced = self._accumulation.forced_boundary
        self._accumulation.forced_boundary = updates
        try:
            super().step()
        finally:
            self._accumulation.forced_boundary = forced

    def _over_data(self, value: Any) -> Any:
        """The mean of all data-parallel ranks' tensors. Only the last stage has any."""
        group = self._trainer.mesh.data

        def mean(own: Tensor) -> Tensor:
            total = own.to(self.device, memory_format=torch.contiguous_format, copy=True)
            with explained(group.ranks):
                dist.all_reduce(total, group=self.seq_data_parallel_group)
            return total / group.world_size

        if value is None or group.world_size == 1:
            return value
        group.sequencer.meet("the mean of the losses")
        return map_tensors(mean, value)


def _checked(data: Any) -> Iterator[Any]:
    if not hasattr(data, "__next__"):
        raise TypeError(f"data_iter must be an iterator, and is a {type(data).__name__}. Pass iter(loader), made once.")
    iterator: Iterator[Any] = data
    return iterator


def _mean(values: list[Any]) -> Any:
    """Of tensors, or of like structures of them."""
    columns = zip(*map(tensors_in, values), strict=True)
    means = (torch.stack(some).to(torch.promote_types(some[0].dtype, torch.float32)).mean(0) for some in columns)
    return map_tensors(lambda _: next(means), values[0])
