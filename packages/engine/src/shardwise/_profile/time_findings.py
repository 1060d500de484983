"""What makes a step slow. A cost counts only as far as three steps in four have it, so a hiccup is no finding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median, median_low

from shardwise._planner.sizes import show_seconds, show_size
from shardwise._profile.digest import StepSums
from shardwise._profile.job import Job
from shardwise._profile.records import Summary
from shardwise._profile.report import Finding

FEWEST_STEPS = 3
_LEAST_SECONDS = 0.005
_LEAST_SHARE = 0.15  # Of the step, for time that could be removed altogether.
_LARGE_SHARE = 0.3  # For work that every step has some of.
_CAUSES = {
    "gathers": "gathers of weights",
    "reductions": "reductions of gradients",
    "exchanges": "the exchanges of the split model",
    "agreement": "the ranks' small messages",
}

Measure = Callable[[StepSums], float]


def steady(values: Iterable[float]) -> float:
    """The lower quartile."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 4]


class TimeFindings:
    """All `summaries` have the same number of steps."""

    def __init__(self, job: Job, summaries: Sequence[Summary]) -> None:
        self._job = job
        self._words = job.wording
        self._summaries = summaries
        self._step = median(step.length for step in summaries[0].steps)
        self._hosts = len({each.host for each in summaries})
        self._laggards: list[Summary] = []
        self._more_work = f"Give each step more work, with {self._words.larger_batch} or more accumulation"

    def __iter__(self) -> Iterator[Finding]:
        if len(self._summaries[0].steps) >= FEWEST_STEPS:
            for find in (self._slow_rank, self._loader, self._script, self._link, self._bubble, self._optimizer):
                yield from find()

    def _slow_rank(self) -> Iterator[Finding]:
        """Against the median of the ranks that do the same work. Waits are left out, since they even all ranks out.

        The script's own collectives even them out too, unseen. So the model's work is also compared alone.
        """
        slow = []
        by_stage = sorted(self._summaries, key=lambda each: each.stage)
        for _, group in itertools.groupby(by_stage, key=lambda each: each.stage):
            peers = list(group)
            in_all, in_model = (_excesses(peers, measure) for measure in (lambda step: step.busy, _in_model))
            for each, *excesses in zip(peers, in_all, in_model, strict=True):
                if self._matters(excesses[1], _LEAST_SHARE):
                    self._laggards.append(each)
                if self._matters(excess := max(excesses), _LEAST_SHARE):
                    slow.append((excess, each, peers))
        if not slow:
            return
        excess, worst, peers = max(slow, key=lambda each: each[0])
        parts: dict[str, Measure] = {
            "forward": lambda step: step.seconds["forward"],
            "backward": lambda step: step.seconds["backward"],
            "the optimizer's step": lambda step: step.seconds["optimizer"],
            "the loader": lambda step: step.loading,
            "the script's own code": lambda step: step.seconds["outside"] - step.loading,
        }
        times = {
            name: (median(map(measure, worst.steps)), median(_across(peers, measure, median_low)))
            for name, measure in parts.items()
        }
        part, (own, norm) = max(times.items(), key=lambda item: item[1][0] - item[1][1])
        who = f"Rank {worst.rank}" + (f", on {worst.host}," if self._hosts > 1 else "")
        how = f"is {own / norm - 1:.0%} slower" if own < 4 * norm else "is much slower"
        text = f"{who} {how} in {part} than the others, which wait for it: {_ms(own)} against {_ms(norm)}."
        if others := [str(each.rank) for _, each, _ in slow if each is not worst]:
            more = f" and {len(others) - 7} more" if len(others) > 7 else ""
            text += f" Also slow: rank {', '.join(others[:7])}{more}."
        if part == "the loader":
            advice = "Look at where that rank reads its data, and at what it alone does between steps, like logging."
            yield self._finding("slow loader", text, excess, advice, "num_workers")
        elif part == "the script's own code":
            yield self._finding("slow rank", text, excess, "Look for work that only that rank does, such as logging.")
        else:
            advice = (
                "If its batches are longer, group the samples by length. Otherwise look for another process on its "
                "device or a throttled clock, or leave it out with `shardwise run --exclude`."
            )
            yield self._finding("slow rank", text, excess, advice)

    def _loader(self) -> Iterator[Finding]:
        """In a pipeline only some stages read, so it is the stage that takes longest."""
        stages = {each.stage for each in self._summaries}
        groups = ([each for each in self._summaries if each.stage == stage] for stage in stages)
        seconds = max(self._in_script(group, lambda step: step.loading) for group in groups)
        if self._matters(seconds, _LEAST_SHARE):
            text = (
                f"The loader takes {seconds / self._step:.0%} of the step. That is all the time before a forward, so "
                "it includes whatever else the script does there, such as calling a model that is not sharded."
            )
            advice = (
                "Load in the background, with num_workers in the DataLoader (dataloader_num_workers under Trainer), "
                "and tokenise beforehand. If the loader is quick, log, evaluate or save less often."
            )
            yield self._finding("slow loader", text, seconds, advice, "num_workers")

    def _script(self) -> Iterator[Finding]:
        seconds = self._in_script(self._summaries, lambda step: step.seconds["outside"] - step.loading)
        if self._matters(seconds, _LARGE_SHARE) and self._summaries[0].sees_forward:
            text = f"The script's own code between the model's passes takes {seconds / self._step:.0%} of the step."
            advice = "Look at how it computes the loss, metrics or rewards, how it generates, and its own collectives."
            yield self._finding("slow script", text, seconds, advice)

    def _link(self) -> Iterator[Finding]:
        """The rank that waits least is the one that the others wait for. Its waits are the link's alone."""
        columns = zip(*(each.steps for each in self._summaries), strict=True)
        least = [min(column, key=_on_link) for column in columns]
        seconds = steady(map(_on_link, least))
        if not self._matters(seconds, _LEAST_SHARE):
            return
        waits = {cause: median(step.waits.get(cause, 0.0) for step in least) for cause in _CAUSES}
        cause = max(waits, key=waits.__getitem__)
        text = (
            f"{seconds / self._step:.0%} of the step waits for the link between the ranks, most of all for "
            f"{_CAUSES[cause]} ({_ms(waits[cause])})."
        )
        advice, setting = self._for_link(cause, waits[cause], least[-1])
        yield self._finding("slow link", text, seconds, advice, setting)

    def _for_link(self, cause: str, seconds: float, step: StepSums) -> tuple[str, str | None]:
        job = self._job
        words = self._words
        options = job.settings.sharding
        budget = f"{'set' if job.settings.memory_budget is None else 'raise'} {words.budget} to what a rank has"
        if cause == "exchanges":
            return "Split the model over fewer ranks, all on one host, and let data parallelism have the rest.", None
        if cause == "gathers" and options.stage == 3 and (repeats := step.gathered_bytes / job.weight_bytes) > 1.25:
            gain = f"{show_size(job.weight_bytes)} more memory would save up to {_ms(seconds * (1 - 1 / repeats))}"
            seen = f"Each weight is gathered {repeats:.1f} times a step. Keeping them in {gain}:"
            # The cache keeps room for what it prefetches, and for two more layers.
            limit = 10 ** math.ceil(math.log10(3 * job.elements + options.prefetch + 1))
            if not job.is_compiled and min(options.max_live, options.max_reuse_distance) < limit:
                limit = max(limit, options.max_live, options.max_reuse_distance)
                limits = f"{words.reuse_distance} and {words.max_live} to {limit}"
                return f"{seen} {budget}, or set {limits}.", words.reuse_distance
            if not job.is_compiled:
                return f"{seen} {budget}.", words.budget
            if job.settings.compile.memory_budget and not job.settings.compile.offload_parameters:
                return f"{seen} raise {words.memory_budget}.", words.memory_budget
        if cause == "reductions":
            if not options.overlap:
                return f"Set {words.overlap} to {words.true}, so that backward goes on meanwhile.", words.overlap
            if options.stage >= 2 and step.backward_passes > 1 and not job.is_compiled:
                advice = f"Stage {options.stage} reduces after each of the {step.backward_passes} backward passes."
                return f"{advice} To sum them locally as far as they fit, {budget}.", words.budget
            if options.wire_dtype is None and not options.quantise.gradients and job.weight_bytes >= 4 * job.elements:
                return f"Send the gradients in bf16, which halves them: set {words.wire_dtype}.", words.wire_dtype
        if cause != "agreement" and self._hosts > 1 and options.stage == 3 and not options.shard_size:
            return f"If the state fits on one host, shard within each, with {words.shard_groups}.", words.shard_groups
        return f"Give each forward more work, with {words.larger_batch}, or use a faster network.", None

    def _bubble(self) -> Iterator[Finding]:
        seconds = self._usual(lambda step: step.waits.get("pipeline", 0.0))
        idlest = steady(_across(self._summaries, lambda step: step.waits.get("pipeline", 0.0), max))
        if not self._matters(idlest, _LARGE_SHARE):
            return
        busy = {each.stage: median(step.busy for step in each.steps) for each in reversed(self._summaries)}
        most = max(busy, key=busy.__getitem__)
        text = f"A stage of the pipeline waits {idlest / self._step:.0%} of the step for the others."
        advice = "Use more micro-batches in a step, or fewer stages."
        if busy[most] > 1.5 * min(busy.values()):
            text += f" Stage {most} works for {_ms(busy[most])}, and another for {_ms(min(busy.values()))}."
            advice = f"Give stage {most} fewer layers, or use fewer stages."
        yield self._finding("idle pipeline", text, (seconds + idlest) / 2, advice)

    def _optimizer(self) -> Iterator[Finding]:
        seconds = self._usual(lambda step: step.seconds["optimizer"])
        if not self._matters(seconds, _LARGE_SHARE):
            return
        job = self._job
        words = self._words
        place = job.settings.offload.optimizer
        text = f"The optimizer's step takes {seconds / self._step:.0%} of the step"
        if place is not None and (place.device == "nvme" or job.capacity_bytes is not None):
            where = "the disk" if place.device == "nvme" else "the host"
            advice = f"{self._more_work}, or leave out {words.offloaded_state} if the state fits."
            yield self._finding(
                "offload", f"{text}, with its state on {where}.", seconds, advice, words.offloaded_state
            )
        elif job.settings.sharding.stage == 0 and job.ranks > 1:
            advice = "At stage 1 each rank updates only its own share."
            yield self._finding("slow optimizer", f"{text}.", seconds, advice, words.stage)
        else:
            other = "" if job.is_fused else f" {job.optimizer} runs its own step here, and a fused AdamW is quicker."
            yield self._finding("slow optimizer", f"{text}.", seconds, f"{self._more_work}.{other}")

    def _in_script(self, ranks: Sequence[Summary], measure: Measure) -> float:
        """What the others have there beyond a rank whose model is slow may be their wait for it."""
        stages = {each.stage for each in ranks}
        own = [steady(map(measure, each.steps)) for each in self._laggards if each.stage in stages]
        return min([steady(_across(ranks, measure, median_low)), *own])

    def _usual(self, measure: Measure) -> float:
        return steady(_across(self._summaries, measure, median_low))

    def _matters(self, seconds: float, share: float) -> bool:
        return seconds >= max(_LEAST_SECONDS, share * self._step)

    def _finding(self, kind: str, text: str, seconds: float, advice: str, setting: str | None = None) -> Finding:
        share = min(seconds / self._step, 1.0)
        cost = f"{share:.0%} of the step ({_ms(seconds)})"
        return Finding(kind=kind, text=text, cost=cost, share=share, advice=advice, setting=setting)


def _across(ranks: Sequence[Summary], measure: Measure, join: Callable[[Iterable[float]], float]) -> list[float]:
    """For each step, one figure of all these ranks."""
    return [join(map(measure, column)) for column in zip(*(each.steps for each in ranks), strict=True)]


def _excesses(peers: Sequence[Summary], measure: Measure) -> list[float]:
    usual = _across(peers, measure, median_low)
    return [steady(measure(step) - norm for step, norm in zip(each.steps, usual, strict=True)) for each in peers]


def _in_model(step: StepSums) -> float:
    return step.busy - step.seconds["outside"]


def _on_link(step: StepSums) -> float:
    return step.seconds["waiting"] - step.waits.get("pipeline", 0.0)


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms" if 0.01 <= seconds < 1 else show_seconds(seconds)
