"""A stage 3 block's states, who holds it, and what becomes of views and edits when it is released."""

import pytest
import torch
from partition_cases import DEFERRED, SHARED, WIDTH, Pair, on_ranks

from shardwise_comm import Phase
from shardwise_zero_partition import gathered, segment_of
from shardwise_zero_partition._params.block import BlockState, Holds
from shardwise_zero_partition._torch_private import unintercepted


def states(pair):
    return [block.state.name for block in pair.sharded.parts.cache.blocks]


@on_ranks(SHARED, DEFERRED)
def test_a_block_is_unsharded_exactly_while_it_is_pinned():
    pair = Pair(3)
    cache = pair.sharded.parts.cache
    block, weight = cache.blocks[0], pair.model.layers[0].weight
    assert block.state is BlockState.SHARDED and not block.buffers()
    cache.read(block)
    assert block.state is BlockState.GATHERED and segment_of(weight).is_sharded
    cache.pin(block), cache.pin(block), cache.unpin(block)
    assert (block.state, block.holds) == (BlockState.UNSHARDED, Holds(pins=1)) and not segment_of(weight).is_sharded
    assert torch.equal(weight, pair.plain.layers[0].weight)
    cache.unpin(block)
    assert block.state is BlockState.SHARDED and not block.holds and not block.buffers()
    with unintercepted():
        assert torch.isnan(weight).all() and weight.shape == (WIDTH, WIDTH)
    pair.sharded.join()


@on_ranks(SHARED, DEFERRED)
def test_reading_releases_the_block_before_unless_an_operator_holds_it():
    pair = Pair(3)
    cache = pair.sharded.parts.cache
    first, second, third = cache.blocks
    cache.read(first), cache.read(second)
    assert states(pair) == ["SHARDED", "GATHERED", "SHARDED"]
    with pair.sharded.passes.running(Phase.FORWARD):
        cache.read(second)
        with cache.held_for_operator(second):
            cache.read(third)
            assert states(pair) == ["SHARDED", "GATHERED", "GATHERED"]
        assert states(pair) == ["SHARDED", "SHARDED", "GATHERED"]
    assert states(pair) == ["SHARDED"] * 3


@on_ranks(SHARED, DEFERRED)
def test_a_prefetch_is_in_flight_until_it_is_read_or_the_pass_ends():
    pair = Pair(3)
    cache = pair.sharded.parts.cache
    with pair.sharded.passes.running(Phase.FORWARD):
        cache.prefetch(tuple(cache.blocks[:2]))
        assert states(pair) == ["IN_FLIGHT", "IN_FLIGHT", "SHARDED"]
        assert torch.equal(pair.model.layers[0].weight, pair.plain.layers[0].weight)
        assert states(pair) == ["GATHERED", "IN_FLIGHT", "SHARDED"]
    assert states(pair) == ["SHARDED"] * 3


@on_ranks(SHARED, DEFERRED)
def test_only_the_running_layer_is_unsharded_and_none_after_an_error():
    pair = Pair(3)
    seen = []
    for layer in pair.model.layers:
        layer.register_forward_pre_hook(lambda *_: seen.append([state == "UNSHARDED" for state in states(pair)]))
    pair.backward()
    assert seen == torch.eye(3, dtype=torch.bool).tolist() and states(pair) == ["SHARDED"] * 3
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        pair.model(torch.ones(1, WIDTH + 1))
    assert states(pair) == ["SHARDED"] * 3


@on_ranks(SHARED, DEFERRED)
def test_a_view_keeps_its_values_after_release():
    pair = Pair(3)
    views = []
    layer = pair.model.layers[0]
    hook = layer.register_forward_pre_hook(lambda *_: views.append(layer.weight.detach()[1:]))
    pair.backward()
    hook.remove()
    pair.backward()  # Layers of the same size are gathered, and would take the buffer if it were free.
    assert states(pair) == ["SHARDED"] * 3 and torch.equal(views[0], pair.plain.layers[0].weight[1:])


def in_place(layer):
    with torch.no_grad():
        layer.weight.mul_(2)


def through_data(layer):
    layer.weight.data[::2] += 1


def by_assignment(layer):
    layer.weight.data = layer.weight.data.flip(0)


@on_ranks(SHARED, DEFERRED, edit=(in_place, through_data, by_assignment), where=("outside", "gathered", "forward"))
def test_an_edit_reaches_the_shards(edit, where):
    pair = Pair(3)
    layer = pair.model.layers[1]
    edit(pair.plain.layers[1])
    if where == "outside":
        edit(layer)
    elif where == "gathered":
        with gathered(layer.parameters()):
            edit(layer)
    else:
        with layer.register_forward_pre_hook(lambda module, _: edit(module)):
            pair.model(torch.ones(1, WIDTH))
    pair.sharded.join()
    pair.sharded.write_back()
    segment = segment_of(layer.weight)
    assert states(pair) == ["SHARDED"] * 3
    assert torch.equal(segment.unit.weights[segment.start : segment.stop], segment.part_of(pair.plain.layers[1].weight))


@on_ranks(SHARED, DEFERRED, stage=(1, 3))
def test_the_edit_of_a_source_rank_reaches_all(stage):
    pair = Pair(stage)
    with gathered(pair.model.parameters(), source=1):
        if pair.group.rank == 1:
            in_place(pair.model.layers[1])
    in_place(pair.plain.layers[1])
    pair.assert_same_weights()
