"""Which ranks hold a unit, on four ranks: two copies of two shards, and experts."""

import torch
from partition_cases import Net, Pair, on_ranks, whole

from shardwise_comm import Mesh
from shardwise_zero_partition import FusedUpdate, Options, ShardedModule, segment_of
from shardwise_zero_partition._layout.mesh_info import MeshInfo

FOUR = ("shared", 4)


@on_ranks(FOUR)
def test_one_copy_of_each_shard_counts_in_the_norm():
    mesh = Mesh.over(shard_size=2)
    info = MeshInfo.on(mesh, data_parallel_size=4, sharded=True)
    assert (info.holders.world_size, info.shard.world_size, info.replicate.world_size) == (4, 2, 2)
    assert mesh.data.all_gather_object(info.counts_in_norm) == [True, True, False, False]
    assert (info.is_expert, info.gradient_scale) == (False, 1)


@on_ranks(FOUR)
def test_what_is_not_sharded_has_one_flat_axis():
    info = MeshInfo.on(Mesh.over(shard_size=2), data_parallel_size=4, sharded=False)
    assert (info.shard.world_size, info.replicate, info.counts_in_norm) == (4, None, True)


@on_ranks(FOUR, stage=(1, 3))
def test_replicas_clip_and_step_like_plain_pytorch(stage):
    pair = Pair(stage, shard_size=2)
    assert all(2 * len(unit.weights) == unit.numel for unit in pair.sharded.units)
    pair.backward()
    norm = FusedUpdate(pair.sharded, torch.optim.Adam(pair.model.parameters(), 0.1, eps=0.1)).step(max_norm=0.1)
    torch.testing.assert_close(torch.tensor(norm), torch.nn.utils.clip_grad_norm_(pair.plain.parameters(), 0.1))
    torch.optim.Adam(pair.plain.parameters(), 0.1, eps=0.1).step()
    pair.assert_same_weights()


@on_ranks(FOUR, stage=(0, 3))
def test_an_expert_has_its_holders_values_and_their_share_of_the_mean(stage):
    mesh = Mesh.over()
    rank = mesh.data.rank
    holders = (rank % 2, rank % 2 + 2)
    model = Net()
    expert, common = model.layers[0].bias, model.layers[1].bias
    expert.data.fill_(rank)
    experts = {expert: mesh.submeshes([holders])[0]}
    ShardedModule(model, Options(stage=stage, resident_size=0), mesh=mesh, experts=experts)
    assert segment_of(expert).unit.holders == holders and segment_of(expert).unit.storage.mesh_info.is_expert
    ((expert.sum() + common.sum()) * (rank + 1)).backward()
    assert whole(expert).eq(holders[0]).all()
    assert whole(expert.grad).eq(sum(holder + 1 for holder in holders) / 4).all()
    assert whole(common.grad).eq((1 + 2 + 3 + 4) / 4).all()
