"""Between a parameter and its flat form."""

import pytest
import torch

from shardwise_zero_partition._storage.codec import codec_for, has_codec

CPU = torch.device("cpu")
TENSORS = {
    "row-major": lambda: torch.randn(3, 5),
    "channels_last": lambda: torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "transposed": lambda: torch.randn(3, 5).T,
    "complex": lambda: torch.randn(3, 5, dtype=torch.complex64),
    "transposed complex": lambda: torch.randn(3, 5, dtype=torch.complex128).T,
    "empty": lambda: torch.randn(3, 0),
    "scalar": lambda: torch.randn(()),
}


@pytest.fixture(params=TENSORS)
def tensor(request):
    torch.manual_seed(0)
    return TENSORS[request.param]()


def test_a_round_trip_keeps_values_and_strides(tensor):
    codec = codec_for(tensor, tensor.dtype, None)
    flat = codec.encode(tensor.contiguous(), CPU)
    assert (flat.shape, flat.dtype) == ((codec.flat_numel,), codec.flat_dtype) and flat.nbytes == tensor.nbytes
    torch.testing.assert_close(codec.decode(flat), tensor, rtol=0, atol=0, check_stride=True)


def test_order_describes_the_flat_form(tensor):
    codec = codec_for(tensor, tensor.dtype, None)
    expected = (tensor.permute(codec.order) if codec.order else tensor).flatten()
    assert torch.equal(codec.encode(tensor, CPU), expected.view(codec.flat_dtype))


def test_decoding_gives_a_view_of_just_its_range(tensor):
    codec = codec_for(tensor, tensor.dtype, None)
    buffer = torch.zeros(48 + codec.flat_numel, dtype=codec.flat_dtype)
    codec.decode(buffer[16:], 16).copy_(tensor)
    assert torch.equal(buffer, torch.nn.functional.pad(codec.encode(tensor, CPU), (32, 16)))


def test_a_tensor_with_gaps_becomes_dense():
    tensor = torch.randn(4, 6)[:, ::2]
    assert torch.equal(codec_for(tensor, tensor.dtype, None).encode(tensor, CPU), tensor.flatten())


def test_a_moment_keeps_its_own_dtype():
    codec = codec_for(torch.zeros(3, 5).T, torch.bfloat16, None)
    moment = torch.randn(5, 3)
    torch.testing.assert_close(codec.decode(codec.encode(moment, CPU)), moment, rtol=0, atol=0)


def test_a_placeholder_keeps_the_layout_that_its_parameter_had():
    earlier = codec_for(torch.zeros(3, 5).T, torch.float32, None)
    assert codec_for(torch.zeros(()).expand(5, 3), torch.float16, earlier).stride == (1, 5)


def test_only_dense_tensors_have_a_flat_form():
    assert has_codec(torch.eye(2)) and not has_codec(torch.eye(2).to_sparse())
