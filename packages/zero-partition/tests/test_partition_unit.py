"""A unit's ranges and padding, and moving a parameter between its parts and the whole."""

import pytest
import torch
from partition_cases import STAGES, on_ranks, weights_of
from torch import nn

from shardwise_comm import connect
from shardwise_zero_partition import Options, ShardedModule, segment_of

THREE = ("shared", 3)


def sharded(stage, **options):
    """Returns the first rank's values too. The others begin with different ones."""
    tensors = [torch.randn(()), torch.randn(0), torch.randn(17), torch.randn(23, 11).T, torch.randn(3)]
    model = nn.ParameterList(nn.Parameter(tensor + connect().rank) for tensor in tensors)
    return model, ShardedModule(model, Options(stage=stage, resident_size=0, **options)), tensors


@on_ranks(THREE, stage=STAGES)
def test_segments_are_aligned_and_disjoint_and_the_padding_is_zero(stage):
    for unit in sharded(stage)[1].units:
        assert unit.numel % (16 * 3) == 0 and len(unit.weights) == (unit.numel // 3 if stage else unit.numel)
        end = 0
        padding = torch.ones(len(unit.weights), dtype=torch.bool)
        for segment in unit.segments:
            assert segment.slot.offset % 16 == 0 and end <= segment.slot.offset < end + 16
            end = segment.slot.end
            padding[segment.start : segment.stop] = False
        assert unit.numel - 16 * 3 <= end <= unit.numel and not unit.weights[padding].any()


@on_ranks(THREE, stage=STAGES)
def test_the_ranks_spans_cover_each_parameter_once(stage):
    model, module, tensors = sharded(stage)
    for param, tensor in zip(model, tensors, strict=True):
        spans = module.group.all_gather_object(segment_of(param).span)
        covered = [index for span in spans for index in range(*span)]
        assert covered == list(range(tensor.numel())) * (1 if stage else 3)


@on_ranks(THREE, stage=STAGES)
def test_parts_have_the_first_ranks_values_and_assemble_to_the_whole(stage):
    model, _, tensors = sharded(stage)
    for param, tensor in zip(model, tensors, strict=True):
        segment = segment_of(param)
        part = segment.unit.weights[segment.start : segment.stop]
        assert torch.equal(part, segment.part_of(tensor))
        segment.meet("a test")
        torch.testing.assert_close(segment.assemble(part), tensor, rtol=0, atol=0, check_stride=True)
    with pytest.raises(ValueError, match=r"4 has shape \(3,\), but the value has \(5,\)"):
        segment.part_of(torch.zeros(5))


@on_ranks(THREE, stage=STAGES)
def test_a_master_refines_its_weight_until_that_is_edited(stage):
    model, module, _ = sharded(stage, dtype=torch.bfloat16)
    segment = segment_of(model[3])
    precise = torch.randn(11, 23)
    segment.set_part(segment.part_of(precise))
    segment.meet("a test")
    segment.spread()
    assert torch.equal(weights_of(model)["3"], precise.bfloat16())
    assert torch.equal(segment.precise_part(), segment.part_of(precise))

    precise[4] = model[3].data[4] = 5
    module.join()
    assert torch.equal(segment.precise_part(), segment.part_of(precise))
    assert torch.equal(segment.unit.master()[segment.start : segment.stop], segment.part_of(precise))
