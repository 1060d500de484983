"""The package alone, on three ranks, whose slices are uneven."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardwise_parallel import Layout, cuts_of, plan_split
from together import Together

ranks = Together((("shared", 3),))


def split_and_plain():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 6), nn.Linear(6, 2)).double()
    plain = copy.deepcopy(model)
    model.tp_plan = {"0": "embedding_rowwise", "1": "colwise_gather_output", "3": "rowwise_split_input"}
    plan_split(model, Layout(tensor=3)).apply()
    return model, plain


@ranks.case()
def first_and_second_gradients_are_slices_of_the_plain_ones():
    model, plain = split_and_plain()
    for each in (model, plain):
        loss = each(torch.arange(10)).square().sum()
        (slope,) = torch.autograd.grad(loss, each[4].weight, create_graph=True)
        (loss + slope.square().sum()).backward()
    cuts = cuts_of(model)
    assert len(cuts) == 4
    for param, whole in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(cuts[param].join(param.grad) if param in cuts else param.grad, whole.grad)


@ranks.case()
def a_slice_is_one_range_of_the_whole():
    model, plain = split_and_plain()
    param, whole = model[3].weight, plain[3].weight
    cut = cuts_of(model)[param]
    assert (cut.start, cut.length, cut.order) == (*[(0, 2), (2, 2), (4, 3)][dist.get_rank()], (1, 0))
    memory = param.as_strided([param.numel()], [1])
    assert torch.equal(memory, whole.permute(cut.order).flatten()[cut.offset :][: len(memory)])
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)


test_alone = ranks.test()
