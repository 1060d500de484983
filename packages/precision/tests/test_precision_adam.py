"""FusedAdam against torch's optimizers."""

import copy
import io

import pytest
import torch

from shardwise_kernels import AdamRow
from shardwise_precision import FusedAdam, adam_row

NARROW = [torch.bfloat16, torch.float16]


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    torch.manual_seed(0)
    return request.param


def make_parameters(device, dtype):
    """One of each layout: plain, scalar, empty, channels last, transposed, and with holes."""
    tensors = [
        torch.randn(shape, device=device).to(dtype) for shape in ((33,), (), (0, 3), (2, 3, 4, 5), (4, 6), (6, 8))
    ]
    tensors[3:] = tensors[3].to(memory_format=torch.channels_last), tensors[4].t(), tensors[5][::2, 1:5]
    return [torch.nn.Parameter(tensor) for tensor in tensors]


def precise_copies(parameters):
    dtype = torch.promote_types(parameters[0].dtype, torch.float32)
    return [torch.nn.Parameter(p.detach().to(dtype).clone(memory_format=torch.contiguous_format)) for p in parameters]


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def step_together(*optimizers, without=None):
    for index, twins in enumerate(zip(*map(parameters_of, optimizers), strict=True)):
        grad = torch.randn(twins[0].shape, device=twins[0].device).to(twins[0].dtype)
        for parameter in twins:
            parameter.grad = None if index == without else grad.to(parameter.dtype, copy=True)
    for optimizer in optimizers:
        optimizer.step()


def precise_values(optimizer):
    return [optimizer.state[p].get("master", p.detach()) for p in parameters_of(optimizer)]


@pytest.mark.parametrize("adam_w_mode", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *NARROW])
def test_follows_torch_with_groups_a_schedule_and_missing_gradients(device, dtype, adam_w_mode):
    def groups(parameters):
        return [{"params": parameters[:2], "lr": 0.05, "betas": (0.5, 0.9)}, {"params": parameters[2:]}]

    parameters = make_parameters(device, dtype)
    settings = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}
    fused = FusedAdam(groups(parameters), adam_w_mode=adam_w_mode, **settings)
    plain = (torch.optim.AdamW if adam_w_mode else torch.optim.Adam)(groups(precise_copies(parameters)), **settings)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in (fused, plain)]
    assert not fused.state
    for step in range(6):
        step_together(fused, plain, without=step)
        for schedule in schedules:
            schedule.step()
    torch.testing.assert_close(precise_values(fused), precise_values(plain))
    assert all(torch.equal(p, value.to(dtype)) for p, value in zip(parameters, precise_values(fused), strict=True))


def test_small_updates_add_up_and_an_edit_wins(device):
    parameter = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16, device=device))
    parameter.grad = torch.ones_like(parameter)
    optimizer = FusedAdam([parameter], lr=2**-10)
    for step in range(32):
        if step == 16:
            parameter.data[1] = 0.5
        optimizer.step()
    assert parameter.tolist() == [1 - 32 / 1024, 0.5 - 16 / 1024]


@pytest.mark.parametrize("dtype", [torch.float32, *NARROW])
def test_resuming_is_exact_even_into_another_memory_format(device, dtype):
    original = FusedAdam(make_parameters(device, dtype), adam_w_mode=False, weight_decay=0.1)
    step_together(original, without=0)
    file = io.BytesIO()
    torch.save(original.state_dict(), file)
    resumed = FusedAdam([torch.nn.Parameter(p.detach().to(dtype)) for p in precise_copies(parameters_of(original))])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True))
    for _ in range(2):
        step_together(original, resumed)
    torch.testing.assert_close(precise_values(resumed), precise_values(original), rtol=0, atol=0)


def test_continues_from_the_state_of_torchs_adam(device):
    plain = torch.optim.Adam(precise_copies(make_parameters(device, torch.float32)), lr=0.1, weight_decay=0.5)
    step_together(plain)
    fused = FusedAdam(precise_copies(parameters_of(plain)))
    fused.load_state_dict(plain.state_dict())
    step_together(fused, plain)
    torch.testing.assert_close(precise_values(fused), precise_values(plain))


@pytest.mark.parametrize("set_grad_none", [True, False])
def test_zero_grad_obeys_its_setting_in_a_copy_too(set_grad_none):
    optimizer = copy.deepcopy(FusedAdam([torch.nn.Parameter(torch.ones(2))], set_grad_none=set_grad_none))
    (parameter,) = parameters_of(optimizer)
    parameter.grad = torch.ones(2)
    optimizer.zero_grad()
    assert parameter.grad is None if set_grad_none else parameter.grad.tolist() == [0, 0]
    optimizer.zero_grad(set_to_none=True)
    assert parameter.grad is None


def test_a_closure_runs_and_a_stale_graph_is_caught():
    parameter = torch.nn.Parameter(torch.ones(2))
    stale = parameter.square().sum()

    def closure():
        loss = parameter.square().sum()
        loss.backward()
        return loss

    assert FusedAdam([parameter], lr=0.25).step(closure) == 2
    assert parameter.tolist() == pytest.approx([0.75, 0.75])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_adam_row_reads_a_group():
    lr = torch.tensor(0.5)
    optimizer = FusedAdam([torch.zeros(1)], lr, False, (0.1, 0.2), 0.3, False, 0.4)
    lr.mul_(0.5)
    row = adam_row(optimizer.param_groups[0], 2, 9, 7)
    assert row == AdamRow(2, 9, 7, 0.25, 0.1, 0.2, 0.3, 0.4, False, False) and type(row.lr) is float


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"amsgrad": True}, "torch.optim.AdamW"), ({"lr": -1}, "lr"), ({"eps": -1}, "eps"), ({"betas": (1, 0)}, "betas")],
)
def test_bad_settings_are_refused_as_defaults_and_in_groups(settings, words):
    with pytest.raises(ValueError, match=words):
        FusedAdam([torch.zeros(1)], **settings)
    with pytest.raises(ValueError, match=words):
        FusedAdam([{"params": [torch.zeros(1)], **settings}])


def test_sparse_gradients_are_refused_with_the_cure():
    table = torch.nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(TypeError, match="SparseAdam"):
        FusedAdam(table.parameters()).step()
