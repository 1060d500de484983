"""What people do to parameters around a training loop gives plain PyTorch's result, or a message."""

import pytest
import torch
from torch import nn

import shardwise
from scenario import WIDTH, config, rank_and_world, start
from shardwise.zero import GatheredParameters, ZeroParamStatus
from shardwise_comm import RankError
from together import Together

ranks = Together()


def twins():
    """Equal matrices, which have one name while the model is being built."""
    with shardwise.zero.Init(config_dict_or_path=config(3)):
        return [nn.Linear(WIDTH, WIDTH, bias=False).weight for _ in range(3)]


@ranks.case()
def ranks_gather_in_any_order():
    matrices, rank = twins(), rank_and_world()[0]
    with GatheredParameters(matrices[::-1] if rank else set(matrices), modifier_rank=0), torch.no_grad():
        for index, matrix in enumerate(matrices):
            matrix.fill_(index + 10 * rank)
    assert [matrix.unique().tolist() for matrix in matrices] == [[0], [1], [2]]


@ranks.case()
def ranks_that_gather_different_twins_are_told():
    matrices = twins()
    with pytest.raises(RankError, match="different calls"), GatheredParameters(matrices[rank_and_world()[0]], 0):
        pass


@ranks.case()
def ds_id_is_the_order_of_creation():
    ids = [param.ds_id for param in (*twins(), *start(3).parameters())]
    everyone = [None] * rank_and_world()[1]
    torch.distributed.all_gather_object(everyone, ids)
    assert all(theirs == list(range(ids[0], ids[0] + 9)) for theirs in everyone)


@ranks.case()
def ds_status_is_the_member():
    layer = start(3, zero={"stage3_param_persistence_threshold": WIDTH}).layers[0]
    kept = layer.weight.ds_status
    with GatheredParameters(layer.weight):
        assert {layer.weight.ds_status, layer.bias.ds_status} == {ZeroParamStatus.AVAILABLE}
        assert kept is ZeroParamStatus.NOT_AVAILABLE
    with pytest.raises(AttributeError, match="GatheredParameters"):
        layer.weight.ds_status = ZeroParamStatus.AVAILABLE
    assert not hasattr(start(2).layers[0].weight, "ds_status")


test_habit = ranks.test()
