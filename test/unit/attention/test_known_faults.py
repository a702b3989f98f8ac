"""Inputs on which other attention kernels have gone wrong, with the results that the formula gives."""

from dataclasses import replace

import numpy as np
import pytest

from nki_samples.kernels.attention import FlashConfig
from nki_samples.oracles import dropout_keep, lse_from_tiles

from support.attention import backward, check_both_passes, forward, problem


def flat(q_len, values, dtype="float32", **options):
    """All scores are zero, dy is one, and there is one feature."""
    call = problem(q_len, len(values), size=1, dtype=dtype, **options)
    v = np.reshape(values, call.v.shape).astype(dtype)
    return replace(call, q=np.zeros_like(call.q), k=np.zeros_like(call.k), v=v, dy=np.ones_like(call.dy))


def test_dropout_of_a_single_weight_gives_zero_or_two_and_leaves_lse_alone(launch):
    first_rows = set()
    _, plain_lse = forward(launch, flat(4, [1] * 4, causal=True))
    for seed in range(8):
        o, lse = forward(launch, flat(4, [1] * 4, causal=True, dropout_p=0.5, seed=seed))
        first_rows.add(float(o[0, 0, 0, 0]))
        np.testing.assert_array_equal(lse, plain_lse)
    assert first_rows == {0.0, 2.0}


def test_a_dropped_key_still_gets_a_score_gradient(launch):
    seed = next(seed for seed in range(99) if dropout_keep(seed, 0.5, 0, 0, [0], [0, 1]).tolist() == [[True, False]])
    call = flat(1, [1, 2], dropout_p=0.5, seed=seed, bias=np.zeros((1, 1, 1, 2), np.float32))
    o, lse = forward(launch, call)
    _, _, dv, dbias = backward(launch, call, (o, lse))
    assert o.item() == pytest.approx(1)
    assert dv.ravel() == pytest.approx([1, 0])
    assert dbias.ravel() == pytest.approx([0.5, -0.5])


def test_bf16_on_inf2(launch):
    check_both_passes(launch, problem(130, config=FlashConfig(should_transpose_v=True)), "inf2")


def test_a_row_without_keys_leaves_the_other_rows_alone(launch):
    bias = np.zeros((1, 1, 5, 9), np.float32)
    before = check_both_passes(launch, problem(5, 9, bias=bias))[0]
    bias[0, 0, 2] = -np.inf
    after = check_both_passes(launch, problem(5, 9, bias=bias))[0]
    np.testing.assert_array_equal(np.delete(after, 2, axis=2), np.delete(before, 2, axis=2))
    assert not after[0, 0, 2].any()


def test_three_keys_against_two_query_tiles_in_fp16(launch):
    check_both_passes(launch, problem(256, 3, dtype="float16", times=3, causal=True, scale=1.0))


def test_a_bias_does_not_switch_the_window_off(launch):
    o, _ = forward(launch, flat(512, range(512), window=(1, 0), bias=np.zeros((1, 1, 512, 512), np.float32)))
    np.testing.assert_allclose(o[0, 0, 1:, 0], np.arange(1, 512) - 0.5, rtol=1e-6)


def test_grouped_heads_keep_their_own_dropout_masks(launch):
    check_both_passes(launch, problem(150, heads=4, kv_heads=2, dropout_p=0.5, seed=7))


def test_a_ragged_query_tile_is_written(launch):
    check_both_passes(launch, problem(200, 2048))


def test_a_scale_of_zero_is_not_the_default(launch):
    call = problem(3, 50, dtype="float32", scale=0.0)
    o, _ = forward(launch, call)
    np.testing.assert_allclose(o[0, 0], np.broadcast_to(call.v[0, 0].mean(axis=0), (3, 64)), atol=1e-6)


@pytest.mark.parametrize(("lse_dtype", "expected"), [("", 104.852), ("bfloat16", 105)])
def test_a_bf16_lse_is_accepted_but_is_not_the_default(launch, lse_dtype, expected):
    call = flat(1, [1] * 128, scale=1.0, config=FlashConfig(lse_dtype=lse_dtype))
    call = replace(call, q=call.q + 10, k=call.k + 10)
    o, lse = forward(launch, call)
    assert float(lse_from_tiles(lse, 1).item()) == pytest.approx(expected, abs=1e-3)
    assert backward(launch, call, (o, lse))[2].sum() == pytest.approx(np.exp(104.852 - expected), rel=1e-3)


@pytest.mark.parametrize(("mixed", "expected"), [(True, 1.0), (False, 1.001)])
def test_fp32_is_rounded_only_under_mixed_precision(launch, mixed, expected):
    o, _ = forward(launch, replace(flat(1, [1.001] * 4), mixed_precision=mixed))
    assert o.item() == pytest.approx(expected, abs=1e-6)
