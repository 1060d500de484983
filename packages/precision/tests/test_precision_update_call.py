"""A kernel call on flat tensors: whole, in windows, and replayed as a graph on the simulated device."""

import pytest
import torch

import simulated_cuda
from multirank import run_ranks
from shardwise_precision import UpdateCall, UpdateGraph, adam_row

RANGES = ((3, 40), (40, 40), (48, 99))


class Flat:
    """Flat bf16 weights with masters, and torch's AdamW on the same ranges in float32."""

    def __init__(self, device="cpu"):
        torch.manual_seed(0)
        self.expected = torch.randn(100).bfloat16().float()
        self.plain = torch.optim.AdamW([self.expected[start:stop] for start, stop in RANGES], eps=0.1)
        master = self.expected.to(device, copy=True)
        state = [torch.zeros_like(master), torch.zeros_like(master)]
        self.call = UpdateCall(master.bfloat16(), torch.zeros_like(master), state, [], master)

    def next_call(self, step, scale):
        """Takes the plain step."""
        group = self.plain.param_groups[0]
        group["lr"] = 0.1 / step
        gradient = torch.randn(100)
        for param, (start, stop) in zip(group["params"], RANGES, strict=True):
            param.grad = gradient[start:stop] * scale
        self.plain.step()
        self.call.gradient.copy_(gradient)
        return self.call._replace(rows=[adam_row(group, start, stop, step) for start, stop in RANGES])

    def check(self):
        torch.testing.assert_close(self.call.master.cpu(), self.expected)
        assert torch.equal(self.call.weights, self.call.master.bfloat16())


@pytest.mark.parametrize("size", [None, 1, 16, 40, 96, 1000])
def test_a_call_or_its_windows_do_what_torch_does(size):
    flat = Flat()
    for step in (1, 2):
        call = flat.next_call(step, 0.5)
        for part in call.windows(size) if size else [call]:
            assert size is None or len(part.weights) <= size + size // 8
            part.run(0.5)
    flat.check()


def test_a_graph_needs_a_gpu():
    assert "GPU" in UpdateGraph.obstacle([torch.zeros(1)])


def count_replays():
    flat, graph = Flat("cuda"), UpdateGraph()
    assert UpdateGraph.obstacle([flat.call.weights]) is None
    replays = []
    for step in range(1, 6):
        if step == 4:
            flat.call.state[0] = flat.call.state[0].clone()
        with simulated_cuda.counting() as counts:
            graph.run([flat.next_call(step, 1 / step)], 1 / step)
        replays.append(counts["graph replays"])
    flat.check()
    return replays


def test_a_graph_follows_the_settings_and_is_captured_again_when_a_tensor_moves():
    assert run_ranks(count_replays, world=1, mode="cuda") == [[0, 1, 1, 0, 1]]
