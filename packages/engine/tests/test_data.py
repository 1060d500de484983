import itertools

import pytest
from torch.utils.data import DataLoader, IterableDataset

from shardwise._deepspeed.data import DeepSpeedDataLoader, RepeatingLoader


def make_loader(dataset, *, batch_size, rank, world_size, collate_fn=None, **options):
    workers, sampler, drop_last = (options.pop(name, None) for name in ("num_workers", "sampler", "drop_last"))
    pin_memory, place = options.pop("pin_memory", False), (world_size, rank)
    return DeepSpeedDataLoader(
        dataset, batch_size, pin_memory, 0, None, collate_fn, workers, sampler, *place, bool(drop_last), **options
    )


class Stream(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


class SizedStream(Stream):
    def __len__(self):
        return self.size


def loaders(dataset, world_size=3, **options):
    options = {"batch_size": 2, "collate_fn": list, **options}
    return [make_loader(dataset, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def samples(*shares):
    return [sample for share in shares for batch in share for sample in batch]


@pytest.mark.parametrize("dataset", [range(7), SizedStream(7)], ids=["indexed", "stream"])
@pytest.mark.parametrize(("drop_last", "batches"), [(False, 2), (True, 1)])
def test_every_rank_has_the_same_number_of_batches(dataset, drop_last, batches):
    shares = loaders(dataset, drop_last=drop_last)
    assert [len(share) for share in shares] == [len(list(share)) for share in shares] == [batches] * 3
    assert len(set(samples(*shares))) == (6 if drop_last else 7)


def test_each_epoch_deals_out_the_whole_dataset_in_a_new_order():
    shares = loaders(range(30))
    first, second = samples(*shares), samples(*shares)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(30))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_epoch_that_stops_early_still_counts_and_can_be_chosen(num_workers):
    (reference,) = loaders(range(30), 1)
    epochs = [samples(reference) for _ in range(3)]
    (loader,) = loaders(range(30), 1, num_workers=num_workers)
    assert next(iter(loader)) == epochs[0][:2]
    assert samples(loader) == epochs[1]
    loader.data_sampler.set_epoch(0)
    assert samples(loader) == epochs[0]
    loader.set_epoch(2)
    assert samples(loader) == epochs[2]


def test_order_without_shuffling_and_with_a_sampler():
    assert samples(loaders(range(6), shuffle=False)[1]) == [1, 4]
    assert samples(loaders(range(6), sampler=[5, 0, 3])[1]) == [5, 0, 3]


def test_a_stream_without_a_length():
    shares = loaders(Stream(5))
    assert [list(share) for share in shares] == [[[0, 3]], [[1, 4]], [[2, 3]]]
    with pytest.raises(TypeError, match="dataset has none"):
        len(shares[0])


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "is empty"),
        (range(3), {"drop_last": True}, "less than one batch"),
        (DataLoader([1]), {}, "already a loader"),
        (iter([1]), {}, "IterableDataset"),
        ("train.txt", {}, "is a str"),
        (Stream(3), {"sampler": [0]}, "leave the sampler out"),
    ],
)
def test_unusable_data_is_refused(dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loaders(dataset, **options)


def test_a_repeating_loader_goes_on_through_epochs():
    loader, reference = (loaders(range(8), 1)[0] for _ in range(2))
    assert list(itertools.islice(RepeatingLoader(loader), 8)) == [*reference, *reference]


def test_a_repeating_loader_does_not_end_quietly():
    with pytest.raises(ValueError, match="no batch"):
        list(RepeatingLoader(iter([1, 2])))
