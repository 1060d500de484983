"""A model that is written as a list of layers, of which each rank builds only those of its stage."""

from __future__ import annotations

import bisect
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise._core._torch_private import map_tensors
from shardwise._core.distributed import start_distributed
from shardwise._deepspeed.checkpointing import checkpoint
from shardwise._deepspeed.parallel import building_over
from shardwise._deepspeed.pipe.topology import PipeDataParallelTopology, PipelineParallelGrid, ProcessTopology
from shardwise._deepspeed.script_utils import set_random_seed
from shardwise_comm import connect
from shardwise_parallel import Stage, balance
from shardwise_zero_partition import segment_of

_BY_SPECS = "Build it outside that block. Given LayerSpecs, a rank keeps only its own stage."


class PipelineError(RuntimeError):
    """A call does not work on a pipeline."""


class LayerSpec:
    """A layer that only its own stage builds, as `typename(*module_args, **module_kwargs)`."""

    def __init__(self, typename: type[nn.Module], *module_args: Any, **module_kwargs: Any) -> None:
        if not (isinstance(typename, type) and issubclass(typename, nn.Module)):
            raise PipelineError(f"LayerSpec takes a subclass of nn.Module first, and got {typename!r}.")
        self.typename = typename
        self.module_args = module_args
        self.module_kwargs = module_kwargs
        self.global_rank = dist.get_rank() if dist.is_initialized() else -1

    def __repr__(self) -> str:
        named = (f"{name}={value!r}" for name, value in self.module_kwargs.items())
        return f"{self.typename.__name__}({', '.join([*map(repr, self.module_args), *named])})"

    def build(self, log: bool = False) -> nn.Module:
        if log:
            print(f"Rank {self.global_rank} builds {self!r}")
        return self.typename(*self.module_args, **self.module_kwargs)


class TiedLayerSpec(LayerSpec):
    """All layers with one `key` are one module, which each of their stages holds.

    Args:
        forward_fn: It is called with the module and the input, in place of the module.
        tied_weight_attr: These are tied, and so are all its other parameters, as they would be in a single stage.
    """

    def __init__(
        self,
        key: str,
        typename: type[nn.Module],
        *module_args: Any,
        forward_fn: Callable[..., Any] | None = None,
        tied_weight_attr: str | Sequence[str] = ("weight",),
        **module_kwargs: Any,
    ) -> None:
        super().__init__(typename, *module_args, **module_kwargs)
        self.key = key
        self.forward_fn = forward_fn
        self.tied_weight_attr = [tied_weight_attr] if isinstance(tied_weight_attr, str) else list(tied_weight_attr)


class PipelineModule(nn.Module):
    """This rank's stage of a list of layers, each of which is called with the output of the one before.

    Every rank must make one, from the same list. A call runs only this stage: train it with `engine.train_batch`.

    Args:
        layers: Modules, `LayerSpec`s and functions. A layer is named by its place in the list.
        num_stages: It must divide the number of ranks.
        topology: In place of `num_stages`.
        loss_fn: It gets the last layer's output and the labels. Without it, that output is the loss.
        seed_layers: Seed the generators for each layer, before it is built and before each call.
        seed_fn: It does that seeding, in place of `set_random_seed`.
        base_seed: What those seeds are made from.
        partition_method: What the stages have about equally much of: "uniform" layers, trained "parameters", or
            with "type:PATTERN" the layers whose class has a name that the regular expression finds.
        activation_checkpoint_interval: So many layers at a time are recomputed in backward. 0 recomputes none.
        activation_checkpoint_func: It gets a function and its inputs.
        checkpointable_layers: The names of the only classes to recompute. By default, whatever has parameters.
        dynamic_shape: Shapes may always change.

    Raises:
        PipelineError: Neither `num_stages` nor `topology` is given, or they do not fit the ranks. Or the layers
            are on the meta device, or `zero.Init` shards them over several stages.
        NotImplementedError: `partition_method` is unknown, or a layer is a PipelineModule.
    """

    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int | None = None,
        topology: ProcessTopology | None = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        seed_layers: bool = False,
        seed_fn: Callable[[int], object] | None = None,
        base_seed: int = 1234,
        partition_method: str = "parameters",
        activation_checkpoint_interval: int = 0,
        activation_checkpoint_func: Callable[..., Any] = checkpoint,
        checkpointable_layers: list[str] | None = None,
        dynamic_shape: bool = False,
    ) -> None:
        super().__init__()
        start_distributed()
        self.global_rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        if topology is None:
            if type(num_stages) is not int or num_stages < 1 or self.world_size % num_stages:
                raise PipelineError(
                    f"num_stages is {num_stages!r}. Give a topology, or a number that divides the {self.world_size} "
                    "rank(s)."
                )
            topology = PipeDataParallelTopology(num_stages, self.world_size // num_stages)
        self._topo = topology
        self._grid = PipelineParallelGrid(topology)
        self.num_stages = self._grid.pipe_parallel_size
        self.stage_id = self._grid.stage_id
        self.loss_fn = loss_fn
        self.seed_layers = seed_layers
        self.seed_fn = seed_fn
        self.base_seed = base_seed
        self.set_checkpoint_interval(activation_checkpoint_interval)
        self.activation_checkpoint_func = activation_checkpoint_func
        self.checkpointable_layers = checkpointable_layers
        self.dynamic_shape = dynamic_shape
        self.micro_offset = 0  # The calls so far.
        self.forward_funcs: list[Callable[[Any], Any]] = []
        self.tied_modules = nn.ModuleDict()
        self._layer_specs = list(layers)
        self._num_layers = len(self._layer_specs)
        if any(isinstance(layer, PipelineModule) for layer in self._layer_specs):
            raise NotImplementedError("A PipelineModule cannot be a layer. Put its layers in the list.")
        self._require_stages_apart()
        self._partition_layers(partition_method)
        connect().agree("pipelines", [f"stages that begin at the layers {self.parts}"])
        self._build()
        if connect().device.type != "meta" and any(each.is_meta for each in (*self.parameters(), *self.buffers())):
            raise PipelineError(f"A PipelineModule cannot have layers on the meta device. {_BY_SPECS}")
        self.to(connect().device)
        self._stage = Stage(self, self._grid.pipeline_axis)
        self._share_out()
        self.synchronize_tied_weights()

    def forward(self, forward_input: Any) -> Any:
        self.micro_offset += 1
        interval = self.activation_checkpoint_interval
        if not interval or not torch.is_grad_enabled():
            return self._run(0, len(self.forward_funcs), self.micro_offset, forward_input)
        x = forward_input
        for start in range(0, len(self.forward_funcs), interval):
            span = functools.partial(self._run, start, start + interval, self.micro_offset)
            inputs = x if isinstance(x, tuple) else (x,)
            funcs = self.forward_funcs[start : start + interval]
            is_recomputed = self._is_checkpointable(funcs)
            if is_recomputed and _begins_in_place(funcs):  # The second run needs the inputs as they were.
                span = functools.partial(_on_copies, span)
            x = self.activation_checkpoint_func(span, *inputs) if is_recomputed else span(*inputs)
        return x

    def partitions(self) -> list[int]:
        """Where each stage begins, and where the last ends."""
        return self.parts

    def stage_owner(self, layer_idx: int) -> int:
        if not 0 <= layer_idx < self._num_layers:
            raise IndexError(f"There are {self._num_layers} layers, and so no layer {layer_idx}.")
        return bisect.bisect(self.parts, layer_idx) - 1

    def set_checkpoint_interval(self, interval: int) -> None:
        if not isinstance(interval, int) or interval < 0:
            raise ValueError(f"activation_checkpoint_interval is {interval!r}. Give a number of layers, or 0 for none.")
        self.activation_checkpoint_interval = interval

    def topology(self) -> ProcessTopology:
        return self._topo

    def mpu(self) -> PipelineParallelGrid:
        return self._grid

    def num_pipeline_stages(self) -> int:
        return self.num_stages

    def get_additional_losses(self) -> dict[str, Tensor] | None:
        """A subclass gives here, by name, further values of the last call. The engine averages the last stage's."""
        return None

    def absent_parameters(self) -> set[Tensor]:
        """Of the layers that came built, and that other stages have."""
        return set(self._absent.values())

    @torch.no_grad()
    def synchronize_tied_weights(self) -> None:
        """Give them the values that their first stage has. Every rank must call it."""
        for param, group in self._stage.tied_groups().items():
            if segment_of(param) is None:  # An engine's are alike already.
                flat = param.flatten().clone()
                group.transport.broadcast(flat, 0)
                param.copy_(flat.view_as(param))

    def _require_stages_apart(self) -> None:
        segments = filter(None, (segment_of(each) for layer in self._layer_specs for each in _given_parameters(layer)))
        sharded_over = {segment.unit.holders for segment in segments if segment.unit.policy.shards_parameters}
        stages = set(self._grid.pipeline_axis.ranks)
        if any(len(stages.intersection(ranks)) > 1 for ranks in (*building_over, *sharded_over)):
            raise PipelineError(f"zero.Init would shard a PipelineModule's layers over several stages. {_BY_SPECS}")

    def _run(self, start: int, stop: int, call: int, *inputs: Any) -> Any:
        x = inputs[0] if len(inputs) == 1 else inputs
        for index, layer in enumerate(self.forward_funcs[start:stop], self._local_start + start):
            self.curr_layer = index
            self._seed(self.base_seed * (call + 1) + index)
            x = layer(x)
        return x

    def _seed(self, seed: int) -> None:
        if self.seed_layers:
            (self.seed_fn or set_random_seed)(seed)

    def _is_checkpointable(self, funcs: Sequence[object]) -> bool:
        if self.checkpointable_layers is not None:
            return all(type(each).__name__ in self.checkpointable_layers for each in funcs)
        return any(isinstance(each, nn.Module) and list(each.parameters()) for each in funcs)

    # Subclasses that place the layers themselves override the first of these, and call the others.

    def _partition_layers(self, method: str = "uniform") -> None:
        kind, _, pattern = method.partition(":")
        if kind.lower() == "type" and pattern:
            found = self._find_layer_type(pattern)
            weights = [int(index in found) for index in range(self._num_layers)]
        elif method.lower() in ("uniform", "parameters"):
            weights = [1] * self._num_layers if method.lower() == "uniform" else self._count_layer_params()
        else:
            raise NotImplementedError(f'partition_method is {method!r}. Choose "uniform", "parameters" or "type:NAME".')
        self.parts = balance(weights, self.num_stages)
        self._set_bounds(self.parts[self.stage_id], self.parts[self.stage_id + 1])

    def _count_layer_params(self) -> list[int]:
        """It builds each layer, and keeps none."""
        built = (layer.build() if isinstance(layer, LayerSpec) else layer for layer in self._layer_specs)
        return [sum(param.shape.numel() for param in _parameters(layer) if param.requires_grad) for layer in built]

    def _find_layer_type(self, layername: str) -> list[int]:
        kinds = (layer.typename if isinstance(layer, LayerSpec) else layer for layer in self._layer_specs)
        names = [getattr(kind, "__name__", type(kind).__name__) for kind in kinds]
        if not (found := [index for index, name in enumerate(names) if re.search(layername, name, re.IGNORECASE)]):
            raise PipelineError(f"No layer's type is like {layername!r}. There are: {', '.join(sorted(set(names)))}.")
        return found

    def _set_bounds(self, start: int, stop: int) -> None:
        self._local_start = start
        self._local_stop = stop

    def _build(self) -> None:
        for index in range(self._local_start, self._local_stop):
            self._seed(self.base_seed + index)
            layer = self._layer_specs[index]
            if isinstance(layer, TiedLayerSpec):
                if layer.key not in self.tied_modules:
                    self.tied_modules[layer.key] = layer.build()
                module = self.tied_modules[layer.key]
                self.forward_funcs.append(functools.partial(layer.forward_fn, module) if layer.forward_fn else module)
                continue
            layer = layer.build() if isinstance(layer, LayerSpec) else layer
            if isinstance(layer, nn.Module):
                self.add_module(str(index), layer)
            self.forward_funcs.append(layer)

    def _share_out(self) -> None:
        """Find what several stages hold, and let go of the built layers of the others."""
        stages: dict[Tensor | str, set[int]] = {}
        for index, layer in enumerate(self._layer_specs):
            for held in [layer.key] if isinstance(layer, TiedLayerSpec) else _given_parameters(layer):
                stages.setdefault(held, set()).add(self.stage_owner(index))
        stages |= {param: set(range(self.num_stages)) for param in _parameters(self.loss_fn)}
        for key, module in self.tied_modules.items():  # Its arguments may be parameters, which have their own entries.
            for param in filter(stages.__contains__, module.parameters()):
                stages[param] |= stages[key]
        own = set(self.parameters())
        for held, some in stages.items():
            if self.stage_id in some and len(some) > 1:
                for param in self.tied_modules[held].parameters() if isinstance(held, str) else own & {held}:
                    self._stage.tied.setdefault(param, tuple(sorted(stages.get(param, some))))
        absent = [held for held in stages if isinstance(held, Tensor) and held not in own]
        self._absent = weakref.WeakValueDictionary({id(param): param for param in absent})
        for index, layer in enumerate(self._layer_specs):
            if isinstance(layer, nn.Module) and self.stage_owner(index) != self.stage_id:
                self._layer_specs[index] = type(layer)


def _begins_in_place(layers: Sequence[object]) -> bool:
    """Whether a module such as `nn.ReLU(inplace=True)` comes before any with weights, which makes a new tensor."""
    parts = (part for layer in layers if isinstance(layer, nn.Module) for part in layer.modules())
    leading = itertools.takewhile(lambda part: not list(part.parameters(recurse=False)), parts)
    return any(getattr(part, "inplace", False) for part in leading)


def _on_copies(function: Callable[..., Any], *inputs: Any) -> Any:
    return function(*map_tensors(Tensor.clone, inputs))


def _parameters(layer: object) -> list[Tensor]:
    return list(layer.parameters()) if isinstance(layer, nn.Module) else []


def _given_parameters(layer: object) -> list[Tensor]:
    """Those that exist before any stage builds its layers, so that all ranks can see who shares them."""
    if not isinstance(layer, LayerSpec):
        return _parameters(layer)
    arguments = (*layer.module_args, *layer.module_kwargs.values())
    return [param for each in arguments for param in ([each] if isinstance(each, nn.Parameter) else _parameters(each))]
