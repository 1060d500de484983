"""Choose each token's experts, and its place in their queues. Random numbers are drawn as DeepSpeed draws them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Gumbel, Uniform

from shardwise._core.logging import WarnOnce
from shardwise_parallel import explained

_JITTER = 1e-2
_warn = WarnOnce(enabled=True)


class Routes(NamedTuple):
    """`experts`, `places` and `weights` are (k, tokens). A route that is dropped has the expert -1."""

    balancing_loss: Tensor
    capacity: Tensor  # The length of each expert's queue.
    num_experts: int
    experts: Tensor
    places: Tensor
    weights: Tensor
    counts: Tensor  # How many tokens chose each expert, before any was dropped.


def top1gating(
    logits: Tensor,
    capacity_factor: float,
    min_capacity: int,
    used_token: Tensor | None = None,
    noisy_gate_policy: str | None = None,
    drop_tokens: bool = True,
    use_rts: bool = True,
    ep_group: Any = None,
    sparse_routes: bool = False,
    use_tutel: bool = False,
) -> tuple[Any, ...]:
    """Send each token to one expert, weighted by its probability. `MoE` describes the other arguments.

    Args:
        logits: (tokens, experts).
        ep_group: Without `drop_tokens`, its ranks agree on the capacity.
        sparse_routes: Whether to return the seven values of `Routes`.

    Returns:
        The balancing loss, the weights as (tokens, experts, capacity), where those are not zero, and the counts.
    """
    if use_tutel:
        warn_of_tutel()
    probabilities = logits.softmax(1)
    chosen = (logits + _gumbel(logits) if noisy_gate_policy == "RSample" else probabilities).argmax(1, keepdim=True)
    wanted = _marks(chosen, logits)
    if used_token is not None:
        wanted = wanted * used_token.reshape(-1, 1)
    counts = wanted.sum(0).detach()
    priority = wanted * torch.rand(wanted.shape, dtype=torch.float32, device=wanted.device) if use_rts else wanted
    if drop_tokens:
        capacity = _capacity(logits, capacity_factor, min_capacity)
        kept = wanted * _best_of_each_expert(priority, capacity)
    else:
        capacity = min(_longest_queue((wanted != 0).sum(0), ep_group), len(logits))
        kept = wanted
    weights = (probabilities * kept).gather(1, chosen)
    loss = _balancing_loss(probabilities, wanted)
    return _result(loss, capacity, chosen, kept != 0, (kept != 0).cumsum(0) - 1, weights, counts, sparse_routes)


def top2gating(
    logits: Tensor,
    capacity_factor: float,
    min_capacity: int,
    drop_tokens: bool = True,
    ep_group: Any = None,
    top2_2nd_expert_sampling: bool = True,
    sparse_routes: bool = False,
) -> tuple[Any, ...]:
    """As `top1gating`, for two experts whose weights add up to 1. In a queue, second choices follow all first ones."""
    probabilities = logits.softmax(1)
    first = probabilities.argmax(1, keepdim=True)
    scores = logits + _gumbel(logits) if top2_2nd_expert_sampling else logits
    second = scores.scatter(1, first, -math.inf).argmax(1, keepdim=True)
    firsts = _marks(first, logits)
    seconds = _marks(second, logits)
    places = torch.where(firsts > 0, firsts.cumsum(0), firsts.sum(0) + seconds.cumsum(0)) - 1
    counts = (firsts + seconds).sum(0)
    capacity = _capacity(logits, 2 * capacity_factor, min_capacity) if drop_tokens else _longest_queue(counts, ep_group)
    kept = (firsts + seconds > 0) & (places < capacity)
    chosen = torch.cat([first, second], 1)
    weights = _normalised((probabilities * kept).gather(1, chosen))
    loss = _balancing_loss(probabilities, firsts)
    return _result(loss, capacity, chosen, kept, places, weights, counts, sparse_routes)


def topkgating(
    logits: Tensor,
    k: int,
    capacity_factor: float,
    min_capacity: int,
    drop_tokens: bool = True,
    ep_group: Any = None,
    drop_policy: str = "probs",
    sparse_routes: bool = False,
) -> tuple[Any, ...]:
    """As `top2gating`, for `k`. A full expert keeps its likeliest tokens, or by the policy "position" its first."""
    if drop_policy not in ("probs", "position"):
        raise ValueError(f'drop_policy is {drop_policy!r}. Choose "probs" or "position".')
    probabilities = logits.softmax(1)
    chosen = probabilities.topk(k, 1).indices
    kept = wanted = _marks(chosen, logits) > 0
    counts = wanted.sum(0)
    capacity = _capacity(logits, k * capacity_factor, min_capacity) if drop_tokens else _longest_queue(counts, ep_group)
    if drop_tokens and drop_policy == "probs":
        kept = wanted & _best_of_each_expert(probabilities * wanted, capacity)
    places = kept.cumsum(0) - 1
    kept = kept & (places < capacity)
    weights = _normalised((probabilities * kept).gather(1, chosen))
    loss = _balancing_loss(probabilities, wanted) / k
    return _result(loss, capacity, chosen, kept, places, weights, counts, sparse_routes)


class TopKGate(nn.Module):
    """A linear router, `wg`, which computes in fp32. `MoE` and `top1gating` describe the arguments.

    Raises:
        ValueError: `k` is more than `num_experts`, or `noisy_gate_policy` is unknown.
    """

    def __init__(
        self,
        model_dim: int,
        num_experts: int,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 8,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        ep_group: Any = None,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        if not 1 <= k <= num_experts:
            raise ValueError(f"k is {k!r}, and there are {num_experts} expert(s). Choose from 1 to that number.")
        if noisy_gate_policy not in (None, "None", "Jitter", "RSample"):
            raise ValueError(f'noisy_gate_policy is {noisy_gate_policy!r}. Choose "Jitter", "RSample" or None.')
        if noisy_gate_policy == "RSample" and k > 1:
            _warn('noisy_gate_policy="RSample" has no effect unless k is 1, as in DeepSpeed.')
        self.wg = nn.Linear(model_dim, num_experts, bias=False)
        self.k = k
        self.capacity_factor = capacity_factor
        self.eval_capacity_factor = eval_capacity_factor
        self.min_capacity = min_capacity
        self.noisy_gate_policy = noisy_gate_policy
        self.drop_tokens = drop_tokens
        self.use_rts = use_rts
        self.ep_group = ep_group
        self.top2_2nd_expert_sampling = top2_2nd_expert_sampling

    def forward(
        self, input: Tensor, used_token: Tensor | None = None, sparse_routes: bool = False, use_tutel: bool = False
    ) -> tuple[Any, ...]:
        """What the gating function for `k` gives for these (tokens, features)."""
        noise = self.noisy_gate_policy if self.training else None
        x = input.float()
        if noise == "Jitter":
            bounds = x.new_full((), 1 - _JITTER), x.new_full((), 1 + _JITTER)
            x = x * Uniform(*bounds, validate_args=False).rsample(x.shape)
        logits = F.linear(x, self.wg.weight.float())
        options: dict[str, Any] = {
            "capacity_factor": self.capacity_factor if self.training else self.eval_capacity_factor,
            "min_capacity": self.min_capacity,
            "drop_tokens": self.drop_tokens,
            "ep_group": self.ep_group,
            "sparse_routes": sparse_routes,
        }
        if self.k == 1:
            options |= {"noisy_gate_policy": noise, "use_rts": self.use_rts, "use_tutel": use_tutel}
            return top1gating(logits, used_token=used_token, **options)
        if used_token is not None:
            _warn("used_token has no effect unless k is 1, as in DeepSpeed.")
        if self.k == 2:
            return top2gating(logits, top2_2nd_expert_sampling=self.top2_2nd_expert_sampling, **options)
        return topkgating(logits, self.k, **options)


def warn_of_tutel() -> None:
    _warn("use_tutel has no effect. The layer gives the same results without Tutel.")


def _gumbel(logits: Tensor) -> Tensor:
    zero = logits.new_zeros((), dtype=torch.float32)
    noise: Tensor = Gumbel(zero, zero + 1, validate_args=False).rsample(logits.shape)
    return noise


def _marks(chosen: Tensor, logits: Tensor) -> Tensor:
    """(tokens, experts), with 1 where the token has chosen the expert."""
    return torch.zeros_like(logits, dtype=torch.int64).scatter_(1, chosen, 1)


def _capacity(logits: Tensor, factor: float, least: int) -> int:
    tokens, experts = logits.shape
    # In fp32, as in DeepSpeed: in double precision, 50 * 1.1 would be rounded up to 56.
    return max(math.ceil(tokens / experts * torch.tensor(factor, dtype=torch.float32, device="cpu")), int(least))


def _longest_queue(counts: Tensor, group: Any) -> int:
    longest = counts.max()
    if group is not None and dist.get_world_size(group) > 1:
        with explained(dist.get_process_group_ranks(group)):
            dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    return int(longest)


def _best_of_each_expert(priority: Tensor, capacity: int) -> Tensor:
    best = priority.topk(min(capacity, len(priority)), 0).indices
    return torch.zeros_like(priority, dtype=torch.bool).scatter_(0, best, True)


def _balancing_loss(probabilities: Tensor, wanted: Tensor) -> Tensor:
    return (probabilities.mean(0) * wanted.float().mean(0)).sum() * wanted.shape[1]


def _normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum(1, keepdim=True).clamp(min=torch.finfo(weights.dtype).eps)


def _result(
    loss: Tensor,
    capacity: int,
    chosen: Tensor,
    kept: Tensor,
    places: Tensor,
    weights: Tensor,
    counts: Tensor,
    is_sparse: bool,
) -> tuple[Any, ...]:
    """`chosen` and `weights` are (tokens, k), and `kept` and `places` are (tokens, experts)."""
    tokens, num_experts = kept.shape
    is_kept = kept.gather(1, chosen)
    places = places.gather(1, chosen) * is_kept
    if is_sparse:
        experts = chosen.where(is_kept, -1)
        length = torch.tensor(capacity, device="cpu")
        return Routes(loss, length, num_experts, experts.T.int(), places.T.int(), weights.T, counts)
    dense = weights.new_zeros(tokens, num_experts * capacity).scatter_add(1, chosen * capacity + places, weights)
    dense = dense.view(tokens, num_experts, capacity)
    return loss, dense, dense != 0, counts
