"""Parked tensors and offloaded activations, under the twin of the streams, where a copy shows NaN until its wait."""

import weakref

import pytest
import torch

from shardwise_offload import (
    FileStore,
    HostStore,
    Mover,
    OffloadedActivation,
    OffloadError,
    is_parked,
    park,
    place_of,
    unpark,
)


@pytest.fixture
def mover():
    return Mover("cpu", deferred=True)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_each_tensor_returns_to_its_first_place(tmp_path, mover, non_blocking):
    host, disk = HostStore(), FileStore(tmp_path)
    weight = torch.nn.Parameter(torch.randn(4, 3))
    tensors = [weight, weight.detach()[1], *(store.allocate(5, torch.half).normal_() for store in (host, disk))]
    expected = [tensor.detach().clone() for tensor in tensors]
    for store, places in ((host, "cpu cpu cpu nvme"), (disk, "nvme " * 4), (host, "nvme " * 4)):
        park(tensors, store, mover, non_blocking=non_blocking).wait()
        assert [place_of(tensor) for tensor in tensors] == places.split()
        assert all(map(torch.equal, tensors, expected))
    tensors.append(weight.detach()[2].zero_())  # A view that is made, and written, while it is parked.
    assert [is_parked(tensor) for tensor in tensors] == [True, True, True, False, True]
    unpark(tensors, mover, non_blocking=non_blocking).wait()
    expected[0][2] = 0
    assert [place_of(tensor) for tensor in tensors] == [None, None, "cpu", "nvme", None]
    assert all(map(torch.equal, tensors, expected)) and not any(map(is_parked, tensors))
    assert tensors[1].data_ptr() == weight[1].data_ptr()


def test_a_move_that_fails_halfway_can_be_undone(mover):
    class Scarce(HostStore):
        def allocate(self, numel, dtype):
            if numel > 8:
                raise OffloadError("no room")
            return super().allocate(numel, dtype)

    tensors, asked = [torch.ones(2), torch.ones(3)], []

    def allocate(numel, dtype, device):
        asked.append((numel, dtype, device.type))
        return torch.empty(numel, dtype=dtype, device=device)

    with pytest.raises(OffloadError, match="no room"):
        park(tensors, Scarce(), mover, non_blocking=True)
    assert [is_parked(tensor) for tensor in tensors] == [True, False]
    unpark(tensors, mover, allocate=allocate)
    assert asked == [(8, torch.uint8, "cpu")]
    assert [(place_of(tensor), tensor.sum().item()) for tensor in tensors] == [(None, 2), (None, 3)]


def test_an_activation_holds_device_memory_only_while_it_travels_or_is_kept(mover):
    source = torch.arange(6.0)
    memory = weakref.ref(source.untyped_storage())
    activation = OffloadedActivation.send(source, HostStore(), mover)
    del source
    assert memory() is not None and not activation.is_off_device
    activation.wait_on_device()
    assert memory() is None and activation.is_off_device
    activation.prefetch()
    assert not activation.is_off_device
    first = activation.fetch(keep=True)
    assert first.tolist() == list(range(6)) and place_of(first) is None
    assert activation.fetch() is first and activation.is_off_device
    assert activation.fetch() is not first
    assert torch.equal(OffloadedActivation(activation.stored, mover, first.device).fetch(), first)
