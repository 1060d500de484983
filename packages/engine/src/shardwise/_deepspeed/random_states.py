"""Megatron's named random states, with which tensor-parallel ranks drop out alike in some layers and not in others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from shardwise._core.savings import moment
from shardwise._deepspeed.accelerator import get_accelerator

MODEL_PARALLEL = "model-parallel-rng"


class CudaRNGStatesTracker:
    """Named states for the accelerator's default generator, which is the CPU's if there is no GPU."""

    def __init__(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        self.states_ = {}
        self.seeds_ = set()

    def get_states(self) -> dict[str, Tensor]:
        """The states as they are now. Later draws do not change the result."""
        return dict(self.states_)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        """Start a state from a seed, and leave the generator as it is.

        Raises:
            ValueError: The name or the seed is taken.
        """
        if name in self.states_:
            raise ValueError(f"A random state called {name!r} exists already. Choose another name, or call reset().")
        if seed in self.seeds_:
            raise ValueError(f"Another random state has the seed {seed}, and would draw alike. Choose another seed.")
        accelerator = get_accelerator()
        with _generator_restored():
            accelerator.manual_seed(seed)
            self.states_[name] = accelerator.get_rng_state()
        self.seeds_.add(seed)

    @contextlib.contextmanager
    def fork(self, name: str = MODEL_PARALLEL) -> Iterator[None]:
        """Inside the block, draws come from the named state and advance only that.

        Raises:
            ValueError: There is no such state.
        """
        if name not in self.states_:
            raise ValueError(
                f"There is no random state called {name!r}. Call model_parallel_cuda_manual_seed(seed) or add() first."
            )
        with _generator_restored():
            set_generator_state(self.states_[name])
            try:
                yield
            finally:
                self.states_[name] = get_accelerator().get_rng_state()


# Layers and checkpoints share no argument, so the states can only belong to the process.
tracker = CudaRNGStatesTracker()
moment.random_states.append((tracker.get_states, tracker.set_states))


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    """The tracker whose states `checkpoint` replays."""
    return tracker


def set_generator_state(new_state: Tensor, device: int | str | torch.device = -1) -> None:
    """Of the accelerator's default generator. -1 is the current device."""
    # A state that was loaded with `map_location` may be on the GPU, where no generator takes it.
    get_accelerator().set_rng_state(new_state.cpu(), None if device == -1 else device)


class Replay:
    """Each block begins with the random states of the moment when this was made, and leaves no trace in them."""

    def __init__(self) -> None:
        self._generator = get_accelerator().get_rng_state()
        self._named = tracker.get_states()
        self._open: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        undo = contextlib.ExitStack()
        undo.enter_context(_generator_restored())
        undo.callback(tracker.set_states, tracker.get_states())
        self._open.append(undo)
        set_generator_state(self._generator)
        tracker.set_states(self._named)

    def __exit__(self, *error: object) -> None:
        self._open.pop().close()


@contextlib.contextmanager
def _generator_restored() -> Iterator[None]:
    before = get_accelerator().get_rng_state()
    try:
        yield
    finally:
        set_generator_state(before)
