"""The attention oracle against PyTorch, and the error criterion against results that it must refuse."""

import numpy as np
import pytest
import torch

from nki_samples.oracles import AttentionOptions, attention, attention_gradients, dropout_keep, judge

B, H, HKV, SQ, SK = 2, 4, 2, 9, 13


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True) for shape in shapes]


def arrays(*tensors):
    return [tensor.detach().numpy() for tensor in tensors]


def assert_same_gradients(ours, loss, inputs):
    for got, expected in zip(ours.values(), torch.autograd.grad(loss, inputs), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-12)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [None, -0.4])
def test_against_pytorchs_own_attention(causal, scale):
    q, k, v, dy = leaves((B, H, SQ, 8), (B, HKV, SK, 8), (B, HKV, SK, 5), (B, H, SQ, 5))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        o = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
    options = AttentionOptions(causal=causal, scale=scale)
    np.testing.assert_allclose(attention(*arrays(q, k, v), options)[0], o.detach(), atol=1e-12)
    assert_same_gradients(attention_gradients(*arrays(q, k, v, dy), options), (o * dy).sum(), (q, k, v))


@pytest.mark.parametrize("bias_shape", [(B, H, SQ, SK), (1, H, 1, SK), (B, 1, SQ, SK)])
def test_every_option_against_autograd(bias_shape):
    shapes = (B, H, SQ, 8), (B, HKV, SK, 8), (B, HKV, SK, 5), (B, H), bias_shape, (B, H, SQ, 5), (B, H, SQ)
    q, k, v, sinks, bias, dy, dlse = leaves(*shapes)
    segments, key_mask = np.arange(SK).reshape(1, SK).repeat(B, 0) // 7, np.arange(B * SK).reshape(B, SK) % 5 > 0
    visible = np.zeros((B, 1, SQ, SK), bool)
    for b, i, j in np.ndindex(B, SQ, SK):
        visible[b, 0, i, j] = i + 3 - 4 <= j <= i + 3 + 1 and key_mask[b, j] and segments[b, i + 3] == segments[b, j]
    keep = np.array([[dropout_keep(11, 0.25, b, h, range(SQ), range(SK)) for h in range(H)] for b in range(B)])

    scores = 2 * torch.tanh(0.7 * q @ k.repeat_interleave(2, 1).mT / 2) + bias
    scores = scores.masked_fill(~torch.tensor(visible), -torch.inf)
    scores = torch.cat([scores, sinks[:, :, None, None].expand(B, H, SQ, 1)], -1)
    o, lse = scores.softmax(-1)[..., :-1] * torch.tensor(keep) / 0.75 @ v.repeat_interleave(2, 1), scores.logsumexp(-1)

    options = AttentionOptions(
        scale=0.7, window=(4, 1), q_offset=3, bias=arrays(bias)[0], softcap=2.0, sinks=arrays(sinks)[0],
        key_mask=key_mask, segment_ids=segments, dropout_p=0.25, seed=11,
    )  # fmt: skip
    for got, expected in zip(attention(*arrays(q, k, v), options), arrays(o, lse), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-12)
    ours = attention_gradients(*arrays(q, k, v, dy), options, dlse=arrays(dlse)[0])
    assert_same_gradients(ours, (o * dy).sum() + (lse * dlse).sum(), (q, k, v, sinks, bias))


EXACT = np.linspace(-1, 1, 1001)


@pytest.mark.parametrize(("error", "passes"), [(1.9e-3, True), (2.1e-3, False), (np.nan, False), (np.inf, False)])
def test_one_element_may_be_twice_as_wrong_as_the_plain_formula(error, passes):
    actual = EXACT.astype(np.float32)
    actual[700] += error
    verdict = judge(actual, EXACT, EXACT + 1e-3)
    assert verdict.passed == passes
    assert "[700]" in verdict.detail


def test_one_rounding_of_the_output_is_allowed_and_two_are_not():
    rounded = EXACT.astype("bfloat16")
    assert judge(rounded, EXACT).passed
    assert not judge((rounded.view(np.uint16) + 2).view(rounded.dtype), EXACT).passed


def test_infinities_and_shapes_must_match():
    exact = np.array([1, -np.inf])
    assert judge(exact.astype(np.float32), exact, exact).passed
    assert not judge(np.float32([1, -3e38]), exact, exact).passed
    assert not judge(np.zeros((2, 1), np.float32), np.zeros(2)).passed
