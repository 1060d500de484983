"""The modules of the layer. Their attributes have DeepSpeed's names, which are in checkpoints and in scripts."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise._deepspeed.layout_mpu import LayoutMpu
from shardwise._deepspeed.moe_layer import groups
from shardwise._deepspeed.moe_layer.gates import Routes, TopKGate, warn_of_tutel
from shardwise._deepspeed.parallel import tensor_parallel_group
from shardwise_comm import Group, connect
from shardwise_parallel import Axis, Share, explained
from shardwise_zero_partition import make_plain, segment_of


class Experts(nn.Module):
    """This rank's experts, in the list `deepspeed_experts`. They begin as copies of `expert`."""

    def __init__(self, expert: nn.Module, num_local_experts: int = 1, expert_group_name: str | None = None) -> None:
        super().__init__()
        if not isinstance(expert, nn.Module):
            raise TypeError(f"expert must be a torch.nn.Module to make copies of, and is {expert!r}.")
        self.deepspeed_experts = nn.ModuleList(copy.deepcopy(expert) for _ in range(num_local_experts))
        self.num_local_experts = num_local_experts
        _mark(self, expert_group_name)

    def forward(self, inputs: Tensor) -> Tensor:
        """Each expert gets an equal part of dimension 1."""
        pairs = zip(self.deepspeed_experts, inputs.chunk(self.num_local_experts, 1), strict=True)
        return torch.cat([_first(expert(rows)) for expert, rows in pairs], 1)


class MOELayer(nn.Module):
    """A gate and its experts. `MoE` describes the arguments.

    Attributes:
        l_aux: The balancing loss of the last call.
        exp_counts: How many of its tokens chose each expert.
    """

    def __init__(
        self,
        gate: nn.Module,
        experts: Experts,
        ep_group_name: str,
        ep_size: int,
        num_local_experts: int,
        use_tutel: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(getattr(experts, "deepspeed_experts", None), nn.ModuleList):
            raise TypeError("experts must keep its modules in the ModuleList deepspeed_experts, as Experts does.")
        if use_tutel:
            warn_of_tutel()
        self.gate = gate
        self.experts = experts
        self.ep_group_name = ep_group_name
        self.ep_size = ep_size
        self.num_local_experts = num_local_experts
        self.share: Share | None = None

    @property
    def ep_group(self) -> Any:
        """The process group of the ranks that have the other experts, once there is one."""
        return None if self.share is None else self.share.axis.process_group

    def forward(self, hidden_states: Tensor, used_token: Tensor | None = None) -> Tensor:
        """The weighted sum of each token's experts. It is zero for a token that all of them have dropped."""
        if self.ep_size > 1 and hidden_states.is_meta:
            raise RuntimeError("An MoE layer's ep_size is not simulated. Plan with ep_size=1, or with no activations")
        if self.ep_size > 1 and self.share is None:
            raise RuntimeError(
                f"This MoE layer has ep_size={self.ep_size}, and does not know its ranks yet. Pass the model to "
                "initialize, or call the layer's set_deepspeed_parallelism() on every rank."
            )
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        routes = Routes(*self.gate(tokens, used_token, True, False))
        self.l_aux = routes.balancing_loss
        self.exp_counts = routes.counts

        # The queues are laid end to end. One more row, of zeros, stands for empty places and for dropped routes.
        capacity = max(int(routes.capacity), 1)
        length = routes.num_experts * capacity
        rows = (routes.experts.long() * capacity + routes.places).where(routes.experts >= 0, length).flatten()
        numbers = torch.arange(len(tokens), device=tokens.device).repeat(len(routes.experts))
        token_in_row = numbers.new_full((length + 1,), len(tokens)).scatter_(0, rows, numbers)[:length]
        queues = _with_zeros(tokens).index_select(0, token_in_row).view(routes.num_experts, capacity, -1)

        results = self._run(queues[None]) if self.share is None else self.share.dispatch(queues, self._run)
        results = _with_zeros(results.reshape(length, -1)).index_select(0, rows)
        weighted = torch.unflatten(results, 0, routes.weights.shape) * routes.weights.unsqueeze(-1)
        return weighted.sum(0).to(results.dtype).reshape(hidden_states.shape)

    def _run(self, queues: Tensor) -> Tensor:
        results: Tensor = self.experts(queues)
        if results.shape.numel() != queues.shape.numel():
            raise ValueError(
                f"The experts made the shape {tuple(results.shape)} of {tuple(queues.shape)}. "
                "An expert must give hidden_size features for each token."
            )
        return results


class MoE(nn.Module):
    """A mixture-of-experts layer. `initialize` tells it which ranks have the other experts.

    Args:
        hidden_size: The features of a token, before and after.
        expert: The module that each expert begins as a copy of. If it returns a tuple, the first item counts.
        num_experts: On all ranks together.
        ep_size: Over how many ranks they are shared out.
        k: How many experts each token goes to.
        capacity_factor: An expert takes so many times its even share of a rank's tokens, and drops the rest.
        eval_capacity_factor: The same in evaluation mode.
        min_capacity: It takes at least so many.
        use_residual: Mix the result with that of `expert` itself, which all tokens go through, by learned weights.
        noisy_gate_policy: In training, "Jitter" scales the gate's input by up to 1%, and "RSample" draws the expert
            if `k` is 1.
        drop_tokens: False makes room for all tokens.
        use_rts: If `k` is 1, a full expert keeps a random choice of its tokens.
        use_tutel: It has no effect, and a warning says so.
        enable_expert_tensor_parallelism: Whether `expert` is this rank's slice, of the tensor group of an mpu.
        top2_2nd_expert_sampling: If `k` is 2, the second expert is drawn by the probabilities of the rest.

    Raises:
        ValueError: `ep_size` does not divide `num_experts`, `k` is more than that, or the policy is unknown.
    """

    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 4,
        use_residual: bool = False,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        use_tutel: bool = False,
        enable_expert_tensor_parallelism: bool = False,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        if ep_size < 1 or num_experts % ep_size:
            raise ValueError(f"ep_size is {ep_size!r}, and num_experts {num_experts!r}. Choose one that divides that.")
        self.num_experts = num_experts
        self.ep_size = ep_size
        self.num_local_experts = local = num_experts // ep_size
        self.expert_group_name = name = groups.name_of(ep_size)
        self.use_residual = use_residual
        self.enable_expert_tensor_parallelism = enable_expert_tensor_parallelism
        experts = Experts(expert, local, name)
        gate = TopKGate(
            hidden_size,
            num_experts,
            k,
            capacity_factor,
            eval_capacity_factor,
            min_capacity,
            noisy_gate_policy,
            drop_tokens,
            use_rts,
            top2_2nd_expert_sampling=top2_2nd_expert_sampling,
        )
        self.deepspeed_moe = MOELayer(gate, experts, name, ep_size, local, use_tutel)
        if use_residual:
            self.mlp = expert
            self.coefficient = nn.Linear(hidden_size, 2)

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        """Share out the experts over all ranks, for use without an engine. Every rank must call it."""
        if self.deepspeed_moe.share is None:
            join_layers(self, connect(), None, use_data_before_expert_parallel_)

    def forward(self, hidden_states: Tensor, used_token: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """All data-parallel ranks must call it together, unless `ep_size` is 1.

        Args:
            hidden_states: Its last dimension has the features.
            used_token: If `k` is 1, a token with 0 here goes to no expert.

        Returns:
            The output, the balancing loss, and how many of this rank's tokens chose each expert.
        """
        output = self.deepspeed_moe(hidden_states, used_token)
        if self.use_residual:
            common = _first(self.mlp(hidden_states))
            of_experts, of_common = self.coefficient(hidden_states).softmax(-1).chunk(2, -1)
            output = output * of_experts + common * of_common
        return output, self.deepspeed_moe.l_aux, self.deepspeed_moe.exp_counts


def has_moe_layers(m: nn.Module) -> tuple[bool, int]:
    """Whether the model has an `MoE`, and how many experts the first one has."""
    first = next((module for module in m.modules() if isinstance(module, MoE)), None)
    return (False, 0) if first is None else (True, first.num_experts)


def join_layers(model: nn.Module, group: Group, mpu: Any, data_first: bool) -> None:
    """Share out each layer's experts within this data-parallel `group`. Every process must call it.

    Raises:
        ValueError: An `ep_size` does not divide the number of those ranks.
    """
    layers = {name: module for name, module in model.named_modules() if isinstance(module, MOELayer)}
    if not layers and mpu is None:  # With an mpu, another pipeline stage may have some.
        return
    axes = groups.make({layer.ep_size for layer in layers.values()}, group, data_first)
    if not axes:
        return
    data = Axis.of_own(group.ranks, meets=True)
    sliced = {m.deepspeed_moe for m in model.modules() if isinstance(m, MoE) and m.enable_expert_tensor_parallelism}
    tensor = None if isinstance(mpu, LayoutMpu) else tensor_parallel_group(mpu, group)  # A split sees to its own.
    if layers:
        groups.note_tensor_size(tensor.size() if sliced and tensor is not None else 1)
    for name, layer in layers.items():
        experts = layer.experts.deepspeed_experts
        _mark(experts, groups.name_of(layer.ep_size))  # A copy of the model has lost the marks, and adapters have none.
        is_copied = tensor is not None and tensor.size() > 1 and layer not in sliced
        for param in experts.parameters():
            segment = segment_of(param)
            if segment is not None and segment.unit.owner is None and (layer.ep_size > 1 or is_copied):
                make_plain(param)  # zero.Init has sharded it over all ranks.
            if is_copied and segment_of(param) is None and not param.is_meta:
                _copy_from_first(param, tensor, group.device)
        if layer.ep_size > 1:
            layer.share = Share(name, len(experts), axes[layer.ep_size], data)
            layer.share.record(experts)


def _copy_from_first(param: Tensor, tensor_group: Any, device: torch.device) -> None:
    """Each rank of the group keeps this expert whole, though Megatron's layers may take it for a slice."""
    vars(param).update(tensor_model_parallel=False, model_parallel=False)
    values = param.detach().to(device, memory_format=torch.contiguous_format, copy=True)
    with explained(dist.get_process_group_ranks(tensor_group)):
        dist.broadcast(values.view(-1).view(torch.uint8), group=tensor_group, group_src=0)
    param.detach().copy_(values)


def _mark(experts: nn.Module, group_name: str | None) -> None:
    for param in experts.parameters():
        vars(param).update(allreduce=False, group_name=group_name)


def _first(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _with_zeros(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, 0, 0, 1))
