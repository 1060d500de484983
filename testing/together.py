"""Run many small multi-rank tests in one set of processes, and still report each by itself."""

import dataclasses
import faulthandler
import functools
import itertools
import os
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
import torch

import shardwise
from multirank import RankError, run_ranks

STAGES = (0, 1, 2, 3)


class Together:
    """`@ranks.case(stage=STAGES)` adds a function to run on every rank; `test_x = ranks.test()` makes the tests.

    A case fails if a rank raises, dies or spends more than `seconds` in it. The later cases then get fresh ranks.
    A case skips by calling `pytest.skip(reason)` on every rank.
    """

    def __init__(self, layouts=(("shared", 2), ("torch", 2), ("deferred", 2)), seconds=240):
        self._cases, self._layouts, self._seconds = {}, layouts, seconds
        self._closed = False

    def case(self, **grid):
        def add(function):
            if self._closed:
                raise ValueError(f"{function.__name__} would never run: move it above the call of test().")
            for values in itertools.product(*grid.values()):
                labels = [f"{key}={getattr(v, '__name__', v)}" for key, v in zip(grid, values, strict=True)]
                name = "-".join([function.__name__, *labels])
                while name in self._cases:  # A class and its name have one label, and both must run.
                    name += "-again"
                self._cases[name] = functools.partial(function, **dict(zip(grid, values, strict=True)))
            return function

        return add

    def test(self):
        self._closed = True
        outcomes = {layout: {} for layout in self._layouts}
        # The deferred streams run on the torch transport too, only with stricter timing.
        covered = ["torch"] if any(mode == "deferred" for mode, _ in self._layouts) else []
        marks = [pytest.mark.slow, pytest.mark.covered]
        layouts = [pytest.param(*pair, marks=marks * (pair[0] in covered)) for pair in self._layouts]

        @pytest.mark.parametrize("name", list(self._cases))
        @pytest.mark.parametrize(("mode", "world"), layouts)
        def test(request, mode, world, name):
            known = outcomes[mode, world]
            while name not in known:
                mine = [item.callspec.params for item in request.session.items if item.function is test]
                selected = [p["name"] for p in mine if (p["mode"], p["world"]) == (mode, world)]
                left = {other: self._cases[other] for other in selected if other not in known}
                known.update(_run_until_one_fails(left, mode, world, self._seconds))
            known[name].report()

        return test


@dataclasses.dataclass
class _Outcome:
    output: str = ""
    failure: str | None = None
    skip: str | None = None

    def report(self):
        print(self.output, end="")
        if self.failure is not None:
            pytest.fail(self.failure, pytrace=False)
        if self.skip is not None:
            pytest.skip(self.skip)


def _run_until_one_fails(cases, mode, world, seconds):
    """Give {name: outcome} for the cases that one set of ranks got to. If the ranks cannot start, that is all cases."""
    # A case that leaves one rank waiting for another should not take the usual ten minutes to say so.
    env = {"DEEPSPEED_TIMEOUT": os.environ.get("DEEPSPEED_TIMEOUT", "1")}
    with tempfile.TemporaryDirectory(prefix="together-") as temporary:
        folder, failure = Path(temporary), None
        try:
            run_ranks(each, list(cases.values()), folder, seconds, world=world, mode=mode, env=env, seconds=1800)
        except pytest.skip.Exception as skip:
            return dict.fromkeys(cases, _Outcome(skip=skip.msg))
        except RankError as error:
            failure = str(error)
        except (Exception, pytest.fail.Exception):  # Such as a failed build, which each case must not try again.
            failure = traceback.format_exc()
        begun = [name for index, name in enumerate(cases) if (folder / str(index)).exists()]
        if not begun:
            return dict.fromkeys(cases, _Outcome(_output(folder / "start"), f"The ranks did not start. {failure}"))
        outcomes = {name: _read(folder / str(index)) for index, name in enumerate(begun)}
        # A barrier ends each case, so the latest that any rank began is the only one that can be unfinished.
        last = outcomes[begun[-1]]
        last.failure = failure
        if failure and "Timeout (" in last.output:
            last.failure = f"It did not finish in {seconds} s. The output shows where it was."
        return outcomes


def _read(folder):
    reasons = [file.read_text() for file in sorted(folder.glob("*.skip"))]
    return _Outcome(_output(folder), skip=reasons[0] if reasons else None)


def _output(folder):
    texts = {file.stem: file.read_text(errors="replace") for file in sorted(folder.glob("*.log"))}
    return "".join(f"[rank {rank}]\n{text}" for rank, text in texts.items() if text)


def each(functions, folder, seconds):
    """On a rank, call the functions until one raises. Each leaves a numbered folder, which outlives the process."""
    faulthandler.enable(2)
    _begin(folder / "start", seconds + 60)
    shardwise.utils.logger.setLevel("WARNING")
    shardwise.init_distributed()
    torch.distributed.barrier()
    for index, function in enumerate(functions):
        _begin(folder / str(index), seconds)
        try:
            function()
        except pytest.skip.Exception as skip:
            (folder / str(index) / f"{os.environ['RANK']}.skip").write_text(skip.msg)
        except BaseException as error:
            # pytest does not explain assertions in these processes.
            values = list(traceback.walk_tb(error.__traceback__))[-1][0].f_locals
            plain = {key: value for key, value in values.items() if isinstance(value, int | float | str | list)}
            print(f"{traceback.format_exc(limit=0)}Values: {plain!r:.2000}", flush=True)
            raise
        if (simulated_cuda := sys.modules.get("simulated_cuda")) and simulated_cuda.is_active():
            simulated_cuda.check()
        sys.stdout.flush()
        torch.distributed.barrier()
    faulthandler.cancel_dump_traceback_later()


def _begin(folder, seconds):
    """From now on this rank's output goes to `folder`, and after `seconds` it prints its stacks there and exits."""
    folder.mkdir(exist_ok=True)
    with (folder / f"{os.environ['RANK']}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
