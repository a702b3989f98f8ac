"""Each option at its edges, in both passes. test_generated.py combines them."""

from dataclasses import replace

import numpy as np
import pytest

from nki_samples.kernels.attention import FlashConfig, flash_attn_bwd, flash_fwd
from nki_samples.oracles import lse_from_tiles

from support.attention import DTYPES, assert_passed, check_both_passes, forward, normal, problem

CHIPS = pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2), ("trn3", 1)])
SMALL_SECTIONS = FlashConfig(seq_tile_size=256, attn_core_tile_size=4)


@CHIPS
@pytest.mark.parametrize("window", [(0, 0), (1, 0), (127, 0), (128, 0), (300, 0), (5, 7), (200, 140), (-1, 3), (3, -1)])
def test_windows(launch, target, lnc, window):
    check_both_passes(launch, problem(700, size=16, window=window, config=SMALL_SECTIONS), target, lnc)


def test_sliding_window_is_causal_and_counts_the_query_itself(launch):
    call = problem(300, window=(99, 0))
    args, _ = call.forward()
    results = launch(flash_fwd)(*args, sliding_window=100, use_causal_mask=False)
    assert_passed(call.judge_forward(results))
    args, _ = call.backward(results)
    assert_passed(call.judge_backward(launch(flash_attn_bwd)(*args, sliding_window=100, use_causal_mask=True)))


@CHIPS
@pytest.mark.parametrize("q_offset", [-1000, -130, -1, 1, 333, 500, 10**6])
def test_query_offsets(launch, target, lnc, q_offset):
    call = problem(200, 700, size=16, causal=True, window=(400, -1), q_offset=q_offset, config=SMALL_SECTIONS)
    check_both_passes(launch, call, target, lnc)


@CHIPS
@pytest.mark.parametrize("shape", [(2, 2, 150), (1, 2, 150), (2, 1, 150), (1, 1, 150), (2, 2, 1), (2, 1, 1), (1, 1, 1)])
def test_bias_broadcasts_and_has_a_gradient(launch, target, lnc, shape):
    bias = normal((*shape, 600))
    bias[..., ::3] = -np.inf
    call = problem(150, 600, batch=2, heads=2, kv_heads=1, size=16, causal=True, q_offset=100, bias=bias)
    dbias = check_both_passes(launch, call, target, lnc)[2][3]
    assert (dbias.shape, dbias.dtype) == (bias.shape, bias.dtype)


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hiding", ["-inf", "-1e30", "lowest", "key_mask", "segments", "offset"])
def test_a_row_with_no_key(launch, target, dtype, hiding):
    bias, ids = np.zeros((2, 1, 140, 300), np.float32), np.zeros((2, 140), np.int32)
    bias[0, 0, :3], ids[0, :3] = {"-1e30": -1e30, "lowest": np.finfo(np.float32).min}.get(hiding, -np.inf), 9
    options = {
        "key_mask": {"key_mask": np.repeat([[False], [True]], 300, axis=1)},
        "segments": {"segment_ids": np.zeros((2, 300), np.int32), "q_segment_ids": ids},
        "offset": {"causal": True, "q_offset": -3},
    }.get(hiding, {"bias": bias})
    call = problem(140, 300, batch=2, dtype=dtype, dlse=normal((2, 1, 140)), config=SMALL_SECTIONS, **options)
    o, lse, (dq, *_) = check_both_passes(launch, call, target)
    assert not o[0, 0, :3].any()
    assert np.isneginf(lse[0, 0, :3, 0]).all()
    assert not dq[0, 0, :, :3].any()


def test_a_bias_just_above_the_limit_still_outweighs_hidden_keys(launch):
    bias = np.full((1, 1, 1, 200), -1e30, np.float32)
    bias[..., 150] = np.nextafter(np.float32(-1e30), np.float32(0))
    call = problem(200, causal=True, bias=bias)
    o, _, _ = check_both_passes(launch, call)
    assert not o[0, 0, :150].any()
    np.testing.assert_array_equal(o[0, 0, 150:], np.broadcast_to(call.v[0, 0, 150], (50, 64)))


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [0.0, -1.0, 1500.0, -1500.0])
def test_scales_of_any_sign_and_scores_up_to_65536(launch, target, dtype, scale):
    call = problem(300, causal=True, scale=scale, dtype=dtype, config=SMALL_SECTIONS)
    call = replace(call, dy=call.dy / 64)  # Keeps the gradients inside fp16.
    check_both_passes(launch, replace(call, dy=call.dy.astype(dtype)), target)


@pytest.mark.parametrize("scale", [1e-8, 1e-6, -1.0, 3.0])
def test_a_hidden_key_of_any_size_never_outweighs_a_visible_one(launch, scale):
    call = problem(100, 128, size=1, causal=True, scale=scale)
    call.q[...], call.k[0, 0, 99] = 1, 1e36 * np.sign(scale)  # Only the last query sees this key.
    assert_passed(call.judge_forward(forward(launch, call)))


def test_visible_scores_of_minus_65536_outweigh_hidden_ones(launch):
    call = problem(200, size=1, causal=True, scale=1.0)
    keys = np.where(np.arange(200) < 100, -256, 256).reshape(call.k.shape).astype(call.k.dtype)
    call = replace(call, q=np.full_like(call.q, 256), k=keys)
    assert_passed(call.judge_forward(forward(launch, call)))


@CHIPS
@pytest.mark.parametrize("sink", [-np.inf, -50.0, 0.3, 200.0])
def test_sinks(launch, target, lnc, sink):
    sinks = np.float32([[sink, 1.0, -1.0]])
    call = problem(300, heads=3, size=16, causal=True, q_offset=-2, sinks=sinks, config=SMALL_SECTIONS)
    _, lse, gradients = check_both_passes(launch, call, target, lnc)
    np.testing.assert_array_equal(lse_from_tiles(lse, 300)[:, :, 0], sinks)  # Row 0 sees the sink alone.
    assert gradients[3].shape == (1, 3)


@CHIPS
@pytest.mark.parametrize("softcap", [0.1, 5.0, 50.0])
def test_softcap_comes_before_the_bias(launch, target, lnc, softcap):
    call = problem(300, times=3, causal=True, softcap=softcap, bias=normal((1, 1, 300, 300), times=3))
    check_both_passes(launch, call, target, lnc)


@CHIPS
def test_packed_sequences_with_padding(launch, target, lnc):
    ids = np.stack(
        [np.repeat(np.int32([2**30, 2**30 + 1, -1]), lengths) for lengths in ((1, 299, 300), (128, 129, 343))]
    )
    key_mask = (np.arange(600) < np.array([[590], [450]])).astype(np.int32)
    call = problem(400, 600, batch=2, causal=True, q_offset=200, segment_ids=ids, key_mask=key_mask)
    check_both_passes(launch, call, target, lnc)


def test_the_longest_segment_changes_no_result(launch):
    call = problem(900, size=16, segment_ids=np.arange(900, dtype=np.int32)[None] // 150)
    args, kwargs = call.forward()
    results = launch(flash_fwd)(*args, **kwargs, max_segment_length=150)
    assert_passed(call.judge_forward(results))
    args, kwargs = call.backward(results)
    assert_passed(call.judge_backward(launch(flash_attn_bwd)(*args, **kwargs, max_segment_length=150)))


@CHIPS
def test_a_gradient_through_lse(launch, target, lnc):
    call = problem(300, causal=True, dlse=normal((1, 1, 300)))
    _, _, (dq, _, dv) = check_both_passes(launch, replace(call, dy=np.zeros_like(call.dy)), target, lnc)
    assert dq.any()
    assert not dv.any()
