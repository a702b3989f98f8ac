"""Attention as plain PyTorch, and the comparison of an operator with it."""

import ml_dtypes
import torch

from nki_samples.oracles import judge


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def operands(batch=1, heads=2, kv_heads=None, rows=20, keys=None, size=8, dtype=torch.float32):
    kv = (batch, kv_heads or heads, rows if keys is None else keys, size)
    return {
        "query": randn(batch, heads, rows, size, dtype=dtype),
        "key": randn(*kv, dtype=dtype),
        "value": randn(*kv, dtype=dtype),
    }


def formula(
    query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False, sliding_window=None, softcap=None,
    sinks=None, segment_ids=None, q_offset=0, window=None, key_mask=None, q_segment_ids=None, max_segment_length=None,
    keep=1.0,
):  # fmt: skip
    """In the dtype of the query. `keep` multiplies the weights, as dropout does."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    positions = torch.arange(query.shape[-2]) + q_offset
    ahead = torch.arange(key.shape[-2]) - positions[:, None]
    seen = (ahead <= 0) | (not is_causal and sliding_window is None)
    if sliding_window is not None:
        seen = seen & (ahead > -sliding_window)
    if window is not None:
        seen = seen & ((ahead >= -window[0]) | (window[0] < 0)) & ((ahead <= window[1]) | (window[1] < 0))
    if max_segment_length is not None:
        seen = seen & (ahead.abs() < max_segment_length)
    if key_mask is not None:
        seen = seen & key_mask.bool()[..., None, None, :]
    if segment_ids is not None:
        own = segment_ids[..., positions] if q_segment_ids is None else q_segment_ids
        seen = seen & (own[..., None, :, None] == segment_ids[..., None, None, :])
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        scores, seen = scores + attn_mask.to(scores.dtype), seen & (attn_mask > -1e30)
    # One more key, without a value, takes the weight of the sink or of a row that sees nothing.
    extra = torch.full_like(scores[..., :1], -6e4) if sinks is None else sinks[:, None, None].to(scores.dtype)
    scores = torch.cat([scores.masked_fill(~seen, -torch.inf), extra.expand(*scores.shape[:-1], 1)], -1)
    return (scores.softmax(-1)[..., :-1] * keep).to(value.dtype) @ value


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def upstream(o):
    """A gradient for `o` that is the same in every dtype."""
    return torch.randn(o.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(o.dtype)


def results(function, arguments, dtype=None):
    """The output, and the gradient of each float tensor among the arguments."""
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in arguments.items() if is_float(x)}
    o = function(**arguments | leaves)
    gradients = torch.autograd.grad(o, list(leaves.values()), upstream(o))
    return {"o": o.detach(), **dict(zip(leaves, gradients, strict=True))}


def as_array(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(ml_dtypes.bfloat16)
    return tensor.numpy()


def assert_matches(actual, arguments, reference=formula):
    """Judge `results` by the project's error criterion."""
    exact, plain = results(reference, arguments, torch.float64), results(reference, arguments)
    assert actual.keys() == exact.keys()
    for name, tensor in actual.items():
        assert tensor.dtype == plain[name].dtype, name
        terms = sink_terms(arguments, exact["o"]) if name == "sinks" else 0.0
        verdict = judge(as_array(tensor), exact[name].numpy(), as_array(plain[name]), name, terms)
        assert verdict.passed, str(verdict)


def sink_terms(arguments, o):
    """A sink's gradient is one sum over all rows. This is its size before the terms cancel, as the catalogue has it."""
    weights = 1 - formula(**arguments | {"value": torch.ones_like(arguments["value"])}).double()
    return (weights * o * upstream(o)).abs().movedim(-3, 0).flatten(1).sum(1).max().item()


def all_options(batch=2, heads=4, rows=20, keys=28, dtype=torch.float32):
    """A call in which every option but dropout changes the result."""
    ids = (torch.arange(keys) >= keys // 2).long() + torch.arange(batch)[:, None]
    return operands(batch, heads, heads // 2, rows, keys, dtype=dtype) | {
        "attn_mask": randn(1, heads, rows, keys),
        "is_causal": True,
        "scale": 0.5,
        "enable_gqa": True,
        "sliding_window": keys // 2,
        "softcap": 4.0,
        "sinks": randn(heads),
        "segment_ids": ids,
        "q_offset": keys - rows,
        "key_mask": torch.rand(batch, keys) > 0.2,
    }
