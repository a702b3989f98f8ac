"""The layers' operators against the functions of PyTorch and Transformers that they replace."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama import modeling_llama as llama
from transformers.models.llama4 import modeling_llama4 as llama4

import nki_samples.torch as ops

from support.torch_layers import assert_replaces, results

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
randn = torch.randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@every_dtype
@pytest.mark.parametrize(
    ("shape", "normalized"), [((2, 3, 40), (40,)), ((3, 4, 10), (4, 10)), ((9,), (9,)), ((0, 8), (8,))]
)
@pytest.mark.parametrize("given", [(True, True), (True, False), (False, True), (False, False)], ids=str)
def test_norms(shape, normalized, given, dtype):
    x = randn(shape).to(dtype)
    weight, bias = (randn(normalized).to(dtype) if each else None for each in given)
    assert_replaces(ops.layer_norm, F.layer_norm, x, normalized, weight, bias, differentiable=4)
    assert_replaces(ops.rms_norm, F.rms_norm, x, normalized, weight, 1e-3, differentiable=3)


def test_the_default_eps_of_rms_norm_is_pytorchs():
    x = torch.full((1, 4), 1e-3, dtype=torch.bfloat16)
    torch.testing.assert_close(ops.rms_norm(x, (4,)), F.rms_norm(x, (4,)), rtol=0, atol=0)


@every_dtype
@pytest.mark.parametrize(("shape", "dim"), [((3, 50), -1), ((4, 5, 6), 1), ((4, 5, 6), 0), ((), 0), ((0, 3), 1)])
def test_softmax(shape, dim, dtype):
    assert_replaces(ops.softmax, F.softmax, randn(shape).to(dtype), dim)


def test_softmax_casts_first():
    x = randn(3, 9).bfloat16()
    torch.testing.assert_close(ops.softmax(x, 1, dtype=torch.float32), F.softmax(x, 1, dtype=torch.float32))


@pytest.mark.filterwarnings("ignore:reduction")
@every_dtype
@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "batchmean", "mean"])
def test_kl_div(reduction, log_target, dtype):
    target = randn(3, 30).log_softmax(-1) if log_target else randn(3, 30).relu()  # It broadcasts over the batch.
    args = randn(2, 3, 30).log_softmax(-1).to(dtype), target.to(dtype), None, None, reduction, log_target
    assert_replaces(ops.kl_div, F.kl_div, *args, same_dtypes=False)
    assert ops.kl_div(*args).dtype == torch.float32


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(
    ("shape", "kind", "dtype"),
    [
        ((7, 20), "classes", torch.bfloat16),
        ((7, 20), "classes", torch.float16),
        ((20,), "classes", torch.float32),
        ((2, 20, 3, 2), "classes", torch.float32),
        ((7, 20), "weighted classes", torch.float32),
        ((2, 20, 3), "weighted probabilities", torch.float32),
    ],
    ids=str,
)
def test_cross_entropy(shape, kind, dtype, reduction, smoothing):
    target = torch.randint(4, 20, shape[:1] + shape[2:] if len(shape) > 1 else ())
    ignore_index = -100 if "probabilities" in kind else 3
    if len(shape) > 1:
        target[1] = ignore_index
    target = randn(shape).softmax(1) if "probabilities" in kind else target
    weight = torch.rand(20) if "weighted" in kind else None
    args = randn(shape).to(dtype), target, weight, None, ignore_index, None, reduction, smoothing
    assert_replaces(ops.cross_entropy, F.cross_entropy, *args)


def test_cross_entropy_of_only_ignored_rows_is_nan_with_a_gradient_of_zero():
    loss, gradient = results(ops.cross_entropy, (randn(3, 5), torch.full((3,), -100)), 1)
    assert loss.isnan() and not gradient.any()


@every_dtype
@pytest.mark.parametrize(
    ("q", "table", "unsqueeze_dim", "transposed"),
    [
        ((2, 4, 5, 8), (2, 5, 8), 1, False),
        ((2, 4, 5, 8), (1, 5, 8), 1, False),
        ((2, 5, 4, 8), (2, 5, 8), 1, True),
        ((2, 5, 4, 8), (2, 5, 8), 2, False),
        ((2, 4, 5, 8), (5, 8), 0, False),
        ((5, 4, 8), (5, 8), -2, False),
        ((2, 4, 0, 8), (2, 0, 8), 1, False),
    ],
)
def test_rope(q, table, unsqueeze_dim, transposed, dtype):
    q, k = (randn(q).to(dtype).transpose(1, 2) if transposed else randn(q).to(dtype) for _ in range(2))
    args = q, k, randn(table).to(dtype), randn(table).to(dtype), unsqueeze_dim
    assert_replaces(ops.apply_rotary_pos_emb, llama.apply_rotary_pos_emb, *args, differentiable=2)


def test_rope_promotes_as_transformers_does_and_takes_its_older_signature():
    q, table = randn(1, 3, 2, 4).bfloat16(), randn(1, 3, 4)
    actual = ops.apply_rotary_pos_emb(q, q, table, table, torch.arange(3), 2)
    torch.testing.assert_close(actual, llama.apply_rotary_pos_emb(q, q, table, table, unsqueeze_dim=2))


def multimodal_rope(q, k, cos, sin, sections):
    planes = [plane for plane, size in enumerate(sections) for _ in range(size)] * 2
    cos, sin = (torch.stack([table[plane, ..., at] for at, plane in enumerate(planes)], -1) for table in (cos, sin))
    return llama.apply_rotary_pos_emb(q, k, cos, sin)


@every_dtype
def test_multimodal_rope(dtype):
    tensors = [randn(shape).to(dtype) for shape in ((2, 4, 5, 12), (2, 2, 5, 12), (3, 2, 5, 12), (3, 2, 5, 12))]
    assert_replaces(ops.apply_multimodal_rotary_pos_emb, multimodal_rope, *tensors, [1, 2, 3], differentiable=2)


@every_dtype
@pytest.mark.parametrize(
    ("table", "theirs"),
    [
        ((2, 5, 4), llama4.apply_rotary_emb),
        ((1, 5, 4), llama4.apply_rotary_emb),
        ((5, 1, 4), llama4.vision_apply_rotary_emb),
    ],
)
def test_llama4_rope(table, theirs, dtype):
    args = randn(2, 5, 4, 8).to(dtype), randn(2, 5, 2, 8).to(dtype), randn(table, dtype=torch.complex64)
    assert_replaces(ops.apply_llama4_rotary_emb, theirs, *args, differentiable=2)


def test_llama4_rope_takes_a_real_table():
    q, table = randn(2, 5, 4, 8), randn(5, 4, dtype=torch.complex64)
    actual = ops.apply_llama4_rotary_emb(q, q, torch.view_as_real(table))
    torch.testing.assert_close(actual, llama4.apply_rotary_emb(q, q, table[None]))


def whole_stack(x, weight, table, target):
    q, k = ops.apply_rotary_pos_emb(
        ops.rms_norm(x, (8,), weight), ops.layer_norm(x, (8,), weight, weight), table, table
    )
    divergence = ops.kl_div(q, ops.softmax(k, -1), reduction="batchmean")
    return divergence + ops.cross_entropy(ops.softmax(k, -1).flatten(0, 2), target)


def test_the_operators_compile_into_one_graph():
    args = randn(1, 2, 3, 8), randn(8), randn(1, 3, 8), torch.randint(8, (6,))
    compiled = torch.compile(whole_stack, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled, args, 2), results(whole_stack, args, 2), rtol=0, atol=0)


def test_fake_shapes_match_the_real_ones():
    x, row, column = randn(3, 8).bfloat16(), randn(8), torch.rand(3) + 1
    q, table, target = randn(1, 2, 3, 8), randn(1, 1, 3, 8), torch.tensor([0, 1, 7])
    calls = {
        "rms_norm": (x, row, 1e-6, 0.0, "llama"),
        "rms_norm_backward": (x, x, row, column, 0.0),
        "layer_norm": (x, row, None, 1e-5),
        "layer_norm_backward": (x, x, row, column, column),
        "softmax": (x,),
        "softmax_backward": (x, x),
        "kl_div": (x, x.abs(), True, False),
        "kl_div_backward": (column[0], x, False, torch.float16),
        "cross_entropy": (x, target, -100, 0.0),
        "cross_entropy_backward": (column, x, target, column, column, -100, 0.0),
        "rope": (q, q, table, table, [], 1, False),
    }
    for name, args in calls.items():
        torch.library.opcheck(getattr(torch.ops.nki_samples, name), args, test_utils=("test_schema", "test_faketensor"))


X, Q, TABLE = randn(3, 4), randn(1, 2, 3, 4), randn(1, 3, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (partial(ops.softmax, X.double(), 1), TypeError, "input has dtype torch.float64"),
        (partial(ops.rms_norm, X, (3,)), ValueError, "normalized_shape is"),
        (partial(ops.rms_norm, X, (4,), casting_mode="olmo"), ValueError, "casting_mode is 'olmo'"),
        (partial(ops.layer_norm, X, (4,), None, randn(3)), ValueError, "bias has shape"),
        (partial(ops.layer_norm, X, (4,), eps=-1), ValueError, "eps is -1"),
        (partial(ops.kl_div, X, X, reduction="average"), ValueError, "reduction is 'average'"),
        (partial(ops.cross_entropy, X, torch.tensor([0, 4, 1])), IndexError, "target holds 4"),
        (partial(ops.cross_entropy, X, torch.tensor([0, 2**32, 1])), IndexError, "target holds 4294967296"),
        (partial(ops.cross_entropy, X, torch.tensor([0, 1])), ValueError, "target has shape"),
        (partial(ops.apply_rotary_pos_emb, Q, Q, TABLE[:, :2], TABLE[:, :2]), ValueError, "a table covers"),
        (partial(ops.apply_rotary_pos_emb, Q, Q, TABLE, TABLE, unsqueeze_dim=0), ValueError, "unsqueeze_dim is 0"),
        (partial(ops.apply_multimodal_rotary_pos_emb, Q, Q, *[randn(3, 1, 3, 4)] * 2, [1, 1, 1]), ValueError, "add up"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
