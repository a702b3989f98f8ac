"""Reductions, selects that reduce, scans and statistics."""

import functools
import operator

import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest

from support.instructions import (
    BF16,
    LOWEST,
    InPsum,
    Out,
    assert_close,
    assert_same,
    column,
    floats,
    integers,
    issue,
    on_tiles,
    refused,
)

X, Y, COLUMN = floats(4, 9), floats(4, 9, seed=1), floats(4, 1)
WORDS = integers(0, 2**32, 4, 3, dtype=np.uint32)
PREDICATE = integers(0, 2, 4, 9, dtype=np.uint8)
CMD = nisa.reduce_cmd
FOLDS = [(nl.add, operator.add), (nl.multiply, operator.mul), (nl.maximum, max), (nl.minimum, min)]

GOOD = {
    nisa.range_select: {
        "dst": Out(X.shape), "on_true_tile": X, "comp_op0": nl.greater_equal, "comp_op1": nl.less,
        "bound0": column(100, 103, 108, 200), "bound1": column(109, 105, 300, 300), "range_start": 100,
    },
    nisa.select_reduce: {"dst": Out(X.shape), "predicate": PREDICATE, "on_true": X, "on_false": -1.0},
    nisa.tensor_partition_reduce: {"dst": Out((1, 9)), "op": nl.add, "data": X},
    nisa.tensor_tensor_scan: {
        "dst": Out(X.shape), "data0": X, "data1": Y, "initial": COLUMN, "op0": nl.multiply, "op1": nl.add,
    },
    nisa.tensor_scalar_cumulative: {"dst": Out(X.shape), "src": X, "op0": nl.add, "op1": nl.add, "imm0": COLUMN},
    nisa.bn_stats: {"dst": Out((4, 6)), "data": X},
    nisa.bn_aggr: {"dst": Out((4, 2)), "data": np.abs(X)},
}  # fmt: skip


def run(instruction, **changes):
    return issue(instruction, **GOOD[instruction] | changes)


def folded(function, rows):
    return np.array([[functools.reduce(function, row)] for row in rows.tolist()])


@pytest.mark.parametrize(("op", "function"), [*FOLDS, (nl.subtract, operator.sub)])
def test_tensor_reduce(op, function):
    assert_close(issue(nisa.tensor_reduce, dst=Out((4, 1)), op=op, data=X, axis=1, negate=True), -folded(function, X))


@pytest.mark.parametrize(("axis", "size"), [((3,), 6), ((2, 3), 2), ((1, 2, 3), 1)])
def test_tensor_reduce_over_the_last_axes(axis, size):
    data = floats(3, 2, 3, 4)
    result = issue(nisa.tensor_reduce, dst=Out((3, size)), op=nl.maximum, data=data, axis=axis)
    assert_same(result, data.max(axis).reshape(3, size))


def test_tensor_reduce_on_bits_and_truths():
    bits = issue(nisa.tensor_reduce, dst=Out((4, 1), "uint32"), op=nl.bitwise_xor, data=WORDS, axis=1)
    truths = issue(nisa.tensor_reduce, dst=Out((4, 1)), op=nl.logical_xor, data=3 * PREDICATE, axis=1)
    assert_same(bits, folded(operator.xor, WORDS))
    assert_same(truths, PREDICATE.sum(1, keepdims=True) % 2)


def test_a_bfloat16_sum_is_kept_in_fp32():
    assert_same(issue(nisa.tensor_reduce, dst=Out((1, 1)), op=nl.add, data=np.ones((1, 999), BF16), axis=1), [[999]])


@pytest.mark.parametrize(("op", "function"), [*FOLDS, (nl.max, max), (nl.min, min)])
def test_tensor_scalar_reduce(op, function):
    values, result = issue(
        nisa.tensor_scalar_reduce,
        dst=Out(X.shape),
        data=X,
        op0=nl.add,
        operand0=COLUMN,
        reduce_op=op,
        reduce_res=Out((4, 1)),
        reduce_cmd=CMD.load_reduce,
        reduce_init=0.5,
        reduce_res_negate=True,
    )
    assert_same(values, X + COLUMN)
    assert_close(result, -folded(function, np.hstack([np.full((4, 1), 0.5), X + COLUMN])))


@pytest.mark.parametrize(("op", "formula"), [(nl.add, np.sum), (nl.average, np.mean), (nl.maximum, np.max)])
def test_tensor_partition_reduce(op, formula):
    assert_close(run(nisa.tensor_partition_reduce, op=op), formula(X.astype(float), axis=0, keepdims=True))


@pytest.mark.parametrize(("op", "function"), [(nl.bitwise_or, operator.or_), (nl.bitwise_and, operator.and_)])
def test_tensor_partition_reduce_on_bits(op, function):
    result = run(nisa.tensor_partition_reduce, dst=Out((1, 3), "uint32"), op=op, data=WORDS)
    assert_same(result, folded(function, WORDS.T).T)


def test_range_select():
    expected = np.full(X.shape, LOWEST)
    expected[0], expected[1, 3:5], expected[2, 8:] = X[0], X[1, 3:5], X[2, 8:]
    values, largest = run(nisa.range_select, on_true_tile=InPsum(X), reduce_res=Out((4, 1)))
    assert_same(values, expected)
    assert_same(largest, expected.max(1, keepdims=True))


def test_the_maximum_of_a_hidden_row_stays_finite_when_its_elements_do_not():
    values, largest = run(nisa.range_select, dst=Out(X.shape, "bfloat16"), reduce_res=Out((4, 1)))
    assert_same(values[3], np.full(9, -np.inf))
    assert largest[3, 0] == LOWEST


@pytest.mark.parametrize(("reverse", "other"), [(False, -1.0), (True, COLUMN)])
def test_select_reduce(reverse, other):
    values, largest = run(
        nisa.select_reduce, on_false=other, reverse_pred=reverse, reduce_res=Out((4, 1)), reduce_cmd=CMD.reset_reduce
    )
    expected = np.where(reverse != PREDICATE, X, other)
    assert_same(values, expected)
    assert_same(largest, expected.max(1, keepdims=True))


@pytest.mark.filterwarnings("ignore:.*N(9|10)")
def test_the_vector_accumulator_is_shared_and_an_idle_call_destroys_it():
    def body(x, y, predicate, interrupt=False):
        result = nl.empty_like(x)
        nisa.tensor_scalar_reduce(result, x, nl.add, 0.0, nl.add)
        if interrupt:
            nisa.select_reduce(result, predicate, x, 0.0)
        nisa.tensor_scalar_cumulative(result, y, nl.add, nl.add, 0.0, reduce_cmd=CMD.reduce)
        return result

    expected = X.sum(1, keepdims=True, dtype=float) + Y.cumsum(1, dtype=float)
    assert_close(on_tiles(body, X, Y, PREDICATE, strict=False), expected)
    with refused("M7", "idle select_reduce"):
        on_tiles(functools.partial(body, interrupt=True), X, Y, PREDICATE, strict=False)


def scanned(step, start, *tiles):
    result = np.zeros(tiles[0].shape)
    for row, state in enumerate(np.broadcast_to(start, (len(result), 1))[:, 0].tolist()):
        for at in range(result.shape[1]):
            result[row, at] = state = step(state, *[float(tile[row, at]) for tile in tiles])
    return result


@pytest.mark.parametrize(
    ("changes", "step"),
    [
        ({}, lambda state, x, y: x * state + y),
        ({"op0": nl.subtract, "op1": nl.maximum}, lambda state, x, y: max(x - state, y)),
        ({"op0": nl.subtract, "reverse0": True}, lambda state, x, y: state - x + y),
        ({"op1": nl.subtract, "reverse1": True}, lambda state, x, y: y - x * state),
    ],
)
def test_tensor_tensor_scan(changes, step):
    assert_close(run(nisa.tensor_tensor_scan, **changes), scanned(step, COLUMN, X, Y))


def test_a_scan_carries_fp32_whatever_it_writes():
    ones = np.ones((1, 4), BF16)
    result = run(nisa.tensor_tensor_scan, dst=Out((1, 4), "bfloat16"), data0=ones, data1=ones, initial=256.0)
    assert_same(result, [[256, 258, 260, 260]])


@pytest.mark.parametrize(
    ("op", "function", "start"),
    [
        (nl.add, operator.add, 0),
        (nl.subtract, operator.sub, 0),
        (nl.multiply, operator.mul, 1),
        (nl.maximum, max, -np.inf),
        (nl.minimum, min, np.inf),
    ],
)
def test_tensor_scalar_cumulative(op, function, start):
    fresh = run(nisa.tensor_scalar_cumulative, op1=op)
    loaded = run(nisa.tensor_scalar_cumulative, op1=op, imm1=Y[:, :1], reduce_cmd=CMD.load_reduce)
    assert_close(fresh, scanned(lambda state, x: function(x, state), start, X + COLUMN))
    assert_close(loaded, scanned(lambda state, x: function(x, state), Y[:, :1], X + COLUMN))


def test_bn_stats():
    expected = [[5, row[::2].mean(), 5 * row[::2].var(), 4, row[1::2].mean(), 4 * row[1::2].var()] for row in X]
    assert_close(run(nisa.bn_stats), expected)


def test_bn_aggr_combines_unequal_pieces_far_from_zero():
    def body(x):
        moments, result = nl.ndarray((3, 18), nl.float32), nl.ndarray((3, 2), nl.float32)
        for piece, (start, end) in enumerate([(0, 512), (512, 599), (599, 600)]):
            nisa.bn_stats(moments[:, nl.ds(6 * piece, 6)], x[:, start:end])
        nisa.bn_aggr(result, moments)
        return result

    data = floats(3, 600) + 100
    assert_close(on_tiles(body, data), np.stack([data.mean(1, dtype=float), data.var(1, dtype=float)], 1), 1e-5)


@pytest.mark.parametrize(
    ("instruction", "rule", "changes"),
    [
        (nisa.range_select, "G8", {"target": "trn1"}),
        (nisa.range_select, "N8", {"on_false_value": -1e30}),
        (nisa.range_select, "N12", {"comp_op0": nl.not_equal}),
        (nisa.range_select, "N12", {"reduce_op": nl.add}),
        (nisa.range_select, "N2", {"bound0": column(0, 0, 0, 0, dtype=np.int32)}),
        (nisa.range_select, "N2", {"on_true_tile": PREDICATE}),
        (nisa.range_select, "P20", {"bound1": 4.0}),
        (nisa.range_select, "N3", {"range_start": 2**24}),
        (nisa.range_select, "N10", {"reduce_cmd": CMD.load_reduce}),
        (nisa.select_reduce, "N13", {"predicate": PREDICATE.astype(np.uint32)}),
        (nisa.select_reduce, "N13", {"on_true": X.astype(np.int32)}),
        (nisa.select_reduce, "M6", {"predicate": InPsum(PREDICATE), "on_true": InPsum(X)}),
        (nisa.select_reduce, "N2", {"reduce_res": Out((4, 1), "int32"), "reduce_cmd": CMD.reset_reduce}),
        (nisa.tensor_partition_reduce, "M5", {"data": InPsum(X)}),
        (nisa.tensor_partition_reduce, "N12", {"op": nl.minimum}),
        (nisa.tensor_partition_reduce, "N12", {"dst": Out(X.shape)}),
        (nisa.tensor_partition_reduce, "N4", {"op": nl.bitwise_or}),
        (nisa.tensor_tensor_scan, "M6", {"data0": InPsum(X), "data1": InPsum(Y)}),
        (nisa.tensor_tensor_scan, "N1", {"op0": nl.abs}),
        (nisa.tensor_tensor_scan, "N4", {"op1": nl.bitwise_or}),
        (nisa.tensor_tensor_scan, "M3", {"initial": column(1)}),
        (nisa.tensor_scalar_cumulative, "N3", {"dst": Out(X.shape, "int32")}),
        (nisa.tensor_scalar_cumulative, "N12", {"op1": nl.less}),
        (nisa.tensor_scalar_cumulative, "N10", {"imm1": 1.0}),
        (nisa.tensor_scalar_cumulative, "N10", {"reduce_cmd": CMD.load_reduce}),
        (nisa.bn_stats, "N12", {"data": floats(4, 513)}),
        (nisa.bn_stats, "N12", {"dst": Out((4, 2))}),
        (nisa.bn_aggr, "N12", {"data": floats(4, 8)}),
    ],
)
def test_refusals(instruction, rule, changes):
    with refused(rule):
        run(instruction, **changes)
