"""The quantised forms against their definition, and the native kernels against the fallback to the bit."""

import pytest
import torch
from kernel_paths import on_path

import shardwise_kernels as kernels
from shardwise_kernels import QUANTISED_BLOCK as BLOCK

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    torch.manual_seed(0)
    return request.param


def packed(values, bits, **feedback):
    out = torch.empty(kernels.quantised_size(values.numel(), bits), dtype=torch.uint8, device=values.device)
    kernels.quantise(out, values, bits, **feedback)
    return out


def unpacked(data, bits):
    out = torch.empty(len(data) // kernels.quantised_size(BLOCK, bits), BLOCK, device=data.device)
    kernels.dequantise(out, data, bits)
    return out


def blocks(count, dtype, device):
    """Of many scales, not aligned, and the first ones odd."""
    values = torch.randn(count, BLOCK) * torch.logspace(-6, 3, count)[:, None]
    values[0] = 0
    values[1, 3], values[2, 63], values[3, 40] = torch.inf, torch.nan, -torch.finfo(dtype).max
    values[4] *= 1e-30
    return torch.cat([torch.zeros(1), values.view(-1)]).to(device, dtype)[1:].view(count, BLOCK)


@pytest.mark.parametrize(("bits", "levels"), [(8, 127), (4, 7)])
def test_values_go_to_the_nearest_step_of_their_block(device, bits, levels):
    values = blocks(41, torch.float32, device)
    result = unpacked(packed(values, bits), bits)
    assert result[[0, 4]].eq(0).all() and result[1:3].isnan().all() and result[3, 40] < 0
    step = values[5:].abs().amax(1, keepdim=True) / levels
    assert ((result - values)[5:].abs() <= 0.5001 * step).all()
    torch.testing.assert_close(result[5:] / step, (result[5:] / step).round())


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", DTYPES)
def test_native_kernels_equal_the_fallback(device, dtype, bits):
    count = 1029 if device == "cpu" else 37  # More than one task, or more than one block of threads.
    sources = [blocks(count, dtype, device) for _ in range(3)]

    def results():
        error = torch.zeros(kernels.quantised_size(count * BLOCK, 8), dtype=torch.uint8, device=device)
        data = torch.cat([packed(values, bits, error=error, beta=0.8) for values in sources])
        found = [data, error, packed(sources[0], bits)]
        for out, exact in ((sources[0].clone(), None), (sources[0].float().clone(), (1, sources[1]))):
            kernels.dequantise(out, data, bits, exact=exact, scale=0.3, accumulate=exact is not None)
            found.append(out)
        out, sumsq = torch.empty_like(sources[0][5:]), torch.ones(1, dtype=torch.float64, device=device)
        kernels.dequantise(out, packed(sources[0][5:], bits), bits, sumsq=sumsq)
        assert sumsq.item() == pytest.approx(1 + out.double().square().sum().item(), rel=1e-6)
        return [*found, out]

    native = results()
    with on_path("reference"):
        torch.testing.assert_close(native, results(), rtol=0, atol=0, equal_nan=True)


def test_error_feedback_sends_later_what_rounding_lost(device):
    values = torch.full((3, BLOCK), 0.03, device=device)
    values[:, 0] = 1  # Without feedback, the others round to zero every time.
    error = packed(torch.zeros_like(values), 8)
    sent = torch.stack([unpacked(packed(values, 4, error=error), 4) for _ in range(40)])
    torch.testing.assert_close(sent.mean(0), values, atol=0.003, rtol=0)
    before = error.clone()
    values[0], values[1, 5], values[2, 9] = 0, torch.inf, torch.nan
    result = unpacked(packed(values, 4, error=error), 4)
    assert result[0].eq(0).all() and result[1:].isnan().all() and torch.equal(error, before)


def test_bad_arguments_are_refused():
    values, data = torch.zeros(BLOCK), torch.zeros(69, dtype=torch.uint8)
    for error, message, call in [
        (ValueError, "pad with zeros", lambda: kernels.quantise(data, values[1:], 8)),
        (ValueError, "4 or 8", lambda: kernels.quantise(data, values, 2)),
        (ValueError, "must have 68", lambda: kernels.dequantise(values, data, 8)),
        (ValueError, "multiple of 4", lambda: kernels.quantise(data[1:], values, 8)),
        (ValueError, "source 1", lambda: kernels.dequantise(values, data[:68], 8, exact=(1, values))),
        (TypeError, "not torch.float64", lambda: kernels.quantise(data[:68], values.double(), 8)),
    ]:
        with pytest.raises(error, match=message):
            call()
