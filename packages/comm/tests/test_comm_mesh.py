"""Meshes: how the axes of a DeviceMesh are read, and the groups that four real ranks get."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from multirank import run_ranks
from shardwise_comm import Mesh, connect
from shardwise_comm._mesh.axes import read_axes
from shardwise_comm.simulation import SimulatedGroup


@pytest.mark.parametrize(
    ("shape", "names", "data_ranks", "model_axes"),
    [
        ((8,), None, [[0, 1, 2, 3, 4, 5, 6, 7]], ()),
        ((2, 4), ("inter", "intra"), [[0, 1, 2, 3], [4, 5, 6, 7]], ()),
        ((4, 2), ("dp_shard", "dp_replicate"), [[0, 2, 4, 6], [1, 3, 5, 7]], ()),
        ((4, 2), ("dp_replicate", "tp"), [[1], [3], [5], [7]], ("tp",)),
        ((2, 2, 2), ("pp", "dp", "tensor_parallel"), [[5, 7]], ("pp", "tensor_parallel")),
        ((2, 4, 1), ("ddp", "fsdp", "mine"), [[0, 1, 2, 3], [4, 5, 6, 7]], ("mine",)),
        ((2, 2, 1, 2), ("dp_replicate", "dp_shard", "cp", "tp"), [[1, 3], [5, 7]], ("cp", "tp")),
    ],
)
def test_what_axes_mean_to_rank_5(shape, names, data_ranks, model_axes):
    axes = read_axes(torch.arange(8).view(shape), names, 5)
    assert (axes.data_ranks, axes.model_axes) == (data_ranks, model_axes)


@pytest.mark.parametrize(
    ("ranks", "names", "message"),
    [
        ([[[0, 1]]], None, '3 unnamed axes.*"dp_shard"'),
        ([[0, 1], [2, 3]], ("data", "model"), "does not say where data is parallel"),
        ([0, 1], ("tp",), "does not say where data is parallel"),
        ([[0, 1], [2, 3]], ("dp", "dp_shard"), "mean the same"),
        ([[0, 1], [2, 3]], ("nodes", "fsdp"), '"nodes" does not say whether.*"dp_replicate"'),
        ([[0, 1], [2, 3]], ("dp", "cp"), '"cp" hold the same parameters'),
        ([[0, 3], [2, 1]], None, "order their ranks differently"),
        ([[0, 3], [2, 1]], ("dp", "tp"), "order their ranks differently"),
        ([1, 2], None, "Rank 0 is not in the mesh"),
    ],
)
def test_an_ambiguous_mesh_is_refused(ranks, names, message):
    with pytest.raises(ValueError, match=message):
        read_axes(torch.tensor(ranks), names, 0)


def members(mesh):
    """The data, shard and replicate ranks, as a collective on each group finds them."""
    found = []
    for group in filter(None, (mesh.data, mesh.shard, mesh.replicate)):
        ranks = torch.empty(group.world_size, device=mesh.device)
        group.transport.all_gather(ranks, torch.full((1,), float(dist.get_rank()), device=mesh.device)).wait()
        assert tuple(ranks.tolist()) == group.ranks
        found.append(group.ranks)
    return found


def meshes_of_four_ranks():
    everyone = connect()
    rank, kind = everyone.rank, everyone.device.type
    row, column, four = ((0, 1), (2, 3))[rank // 2], ((0, 2), (1, 3))[rank % 2], (0, 1, 2, 3)

    traffic = everyone.transport.traffic.copy()
    plain = Mesh.over()
    assert (plain.device_mesh.mesh.tolist(), plain.device_mesh.mesh_dim_names) == ([0, 1, 2, 3], ("dp_shard",))
    assert everyone.transport.traffic == traffic
    for mesh in (plain, Mesh.over(shard_size=4), Mesh.over(shard_size=9), Mesh(init_device_mesh(kind, (4,)))):
        assert mesh.data is mesh.shard is mesh.everyone is everyone
        assert mesh.replicate is None

    hybrid = Mesh.over(shard_size=2)
    assert members(hybrid) == [four, row, column]
    grid = init_device_mesh(kind, (2, 2), mesh_dim_names=("dp", "tp"))
    unnamed = init_device_mesh(kind, (2, 2))
    with mock.patch.object(dist, "new_group", side_effect=AssertionError("these groups exist")):
        assert hybrid.device_mesh.mesh.tolist() == [[0, 1], [2, 3]]
        assert tuple(hybrid.device_mesh.get_coordinate()) == divmod(rank, 2)
        for same in (Mesh(unnamed), Mesh(hybrid.device_mesh)):
            assert (same.data, same.shard, same.replicate) == (everyone, hybrid.shard, hybrid.replicate)
        split, sliced = Mesh(grid), Mesh(grid["dp"])
        assert members(split) == members(sliced) == [column, column]
        assert (split.model_axes, split.everyone, split.device_mesh) == (("tp",), everyone, grid)
        first, everybody, again = hybrid.submeshes([column[::-1], four, column])
        assert (first, everybody, first.data, first.replicate) == (again, hybrid, hybrid.replicate, None)

    (experts,) = Mesh.over(shard_size=1).submeshes([column])
    assert members(experts) == [column, (rank,), column]
    uneven = (0,) if rank == 0 else (1, 2, 3)
    irregular = Mesh.over(*everyone.parts([uneven]))
    assert tuple(irregular.device_mesh.mesh.tolist()) == uneven
    assert [mesh.data.ranks for mesh in plain.submeshes([] if rank < 2 else [row])] == ([] if rank < 2 else [row])

    other = "cpu" if kind == "cuda" else "meta"
    for refused, message in [
        (lambda: Mesh.over(shard_size=3), "4 ranks cannot be cut into sharding groups of 3"),
        (lambda: Mesh.over(shard_size=-1), "Give a positive size"),
        (lambda: plain.submeshes([[(rank + 1) % 4]]), "Ask only for its own"),
        (lambda: Mesh(DeviceMesh(other, four, _init_backend=False)), f"Make it with the device type '{kind}'"),
    ]:
        with pytest.raises(ValueError, match=message):
            refused()
    with pytest.raises(TypeError, match="init_device_mesh"):
        Mesh(dist.group.WORLD)
    return everyone.local_world_size


@pytest.mark.parametrize("mode", ["shared", "cuda"])
def test_four_ranks(mode):
    assert run_ranks(meshes_of_four_ranks, world=4, mode=mode) == [4] * 4


def test_a_simulated_mesh_counts_what_its_parts_send():
    group = SimulatedGroup(64, lambda _: None)
    mesh = Mesh.over(group, 8)
    (experts,) = mesh.submeshes([range(0, 64, 4)])
    assert [each.world_size for each in (mesh.shard, mesh.replicate, experts.shard, experts.replicate)] == [8, 8, 8, 2]
    assert (mesh.device_mesh.shape, experts.everyone) == ((8, 8), group)
    buffer = torch.empty(800, dtype=torch.uint8, device="meta")
    mesh.shard.transport.all_gather(buffer, buffer[:100])
    experts.replicate.transport.all_reduce_mean(buffer)
    assert (mesh.shard.bytes_sent, group.bytes_sent) == (700, 1500)
