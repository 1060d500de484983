"""Run many small multi-rank tests in one set of processes, and still report each by itself."""

import functools
import itertools
import os

import pytest

from multirank import MODES, run_ranks
from scenario import each

STAGES = (0, 1, 2, 3)


class Together:
    """`@ranks.case(stage=STAGES)` adds a function to run on every rank; `test_x = ranks.test()` makes the tests."""

    def __init__(self, layouts=tuple((mode, 2) for mode in MODES)):
        self._cases, self._layouts = {}, layouts

    def case(self, **grid):
        def add(function):
            for values in itertools.product(*grid.values()):
                labels = [f"{key}={getattr(v, '__name__', v)}" for key, v in zip(grid, values, strict=True)]
                bound = functools.partial(function, **dict(zip(grid, values, strict=True)))
                self._cases["-".join([function.__name__, *labels])] = (bound,)
            return function

        return add

    def test(self):
        outcomes = {}
        # The deferred streams run on the torch transport too, only with stricter timing.
        covered = ["torch"] if any(mode == "deferred" for mode, _ in self._layouts) else []
        layouts = [pytest.param(*pair, marks=[pytest.mark.slow] * (pair[0] in covered)) for pair in self._layouts]

        @pytest.mark.parametrize("name", self._cases)
        @pytest.mark.parametrize(("mode", "world"), layouts)
        def test(request, mode, world, name):
            if (mode, world) not in outcomes:
                mine = [item.callspec.params for item in request.session.items if item.function is test]
                chosen = {p["name"]: self._cases[p["name"]] for p in mine if (p["mode"], p["world"]) == (mode, world)}
                # A case that fails on one rank leaves the others waiting, so waits are short.
                env = {"DEEPSPEED_TIMEOUT": os.environ.get("DEEPSPEED_TIMEOUT", "1")}
                outcomes[mode, world] = None
                outcomes[mode, world] = run_ranks(each, chosen, world=world, mode=mode, env=env, seconds=600)
            assert outcomes[mode, world] is not None, "The ranks did not finish: see the first test of this layout."
            for rank, outcome in enumerate(outcomes[mode, world]):
                if outcome[name]:
                    pytest.fail(f"rank {rank}: {outcome[name]}", pytrace=False)

        return test
