"""Views select the same elements as NumPy's, for reading and for writing."""

import math

import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nki_samples import emulator

from support.instructions import BF16, assert_same, column, floats, integers, on_tensors, on_tiles, refused

seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)
shapes = st.lists(st.integers(1, 6), min_size=2, max_size=4).map(tuple)


def numbered(*shape):
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def subscript(draw, array, fixed):
    key = []
    for axis, size in enumerate(array.shape[: draw(st.integers(1, array.ndim))]):
        start = draw(st.integers(0, size - 1))
        stop = draw(st.none() | st.integers(start + 1, size))
        step = 1 if axis < fixed else draw(st.integers(1, 3))
        key.append(draw(st.sampled_from([slice(start, stop, step), slice(None), start, start - size])))
    same = list(key)
    if fixed and isinstance(key[0], int):  # On chip, the partition dimension stays.
        same[0] = slice(key[0], key[0] + 1 or None)
    result = array[(*same, ...)]
    return lambda tensor: tensor[tuple(key)], result[(..., *[None] * (fixed + 1 - result.ndim))]


def permutation(draw, array, fixed):
    order = (*range(fixed), *draw(st.permutations(range(fixed, array.ndim))))
    return lambda tensor: tensor.permute(order), array.transpose(order)


def split(draw, array, fixed):
    axis = draw(st.integers(fixed, array.ndim - 1))
    outer = draw(st.sampled_from([part for part in range(1, 7) if array.shape[axis] % part == 0]))
    shape = (*array.shape[:axis], outer, -1, *array.shape[axis + 1 :])
    by_axis = draw(st.booleans())
    return lambda tensor: tensor.reshape_dim(axis, (outer, -1)) if by_axis else tensor.reshape(shape), array.reshape(
        shape
    )


def merge(draw, array, fixed):
    start = draw(st.integers(fixed, array.ndim - 1))
    end = draw(st.integers(start, array.ndim - 1))
    result = array.reshape(*array.shape[:start], -1, *array.shape[end + 1 :])
    if not np.shares_memory(result, array):  # NumPy had to copy, so no view can do it.
        return lambda tensor: refuses_to_merge(tensor, start, end), array
    return lambda tensor: tensor.flatten_dims(start, end), result


def refuses_to_merge(tensor, start, end):
    with refused("M1", "copy it first"):
        tensor.flatten_dims(start, end)
    return tensor


def repeat(draw, array, fixed):
    axis, count = draw(st.integers(fixed, array.ndim)), draw(st.integers(1, 3))
    result = np.broadcast_to(np.expand_dims(array, axis), (*array.shape[:axis], count, *array.shape[axis:]))
    return lambda tensor: tensor.expand_dim(axis).broadcast(axis, count), result


@st.composite
def chains(draw, kinds):
    """An array of its own positions, whether it is on chip, some views, and the positions that they leave."""
    whole, on_chip = numbered(*draw(shapes)), draw(st.booleans())
    views, result = [], whole
    for kind in draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=4)):
        view, result = kind(draw, result, int(on_chip))
        views.append(view)
    return whole, on_chip, views, result


def viewed(tensor, views):
    for view in views:
        tensor = view(tensor)
    return tensor


@seeded
@given(chains([subscript, permutation, split, merge, repeat]))
def test_reading_through_views(chain):
    whole, on_chip, views, expected = chain
    assert_same(on_tensors(lambda x: viewed(nl.load(x) if on_chip else x, views), whole), expected)


@seeded
@given(chains([subscript, permutation, split, merge]))
def test_writing_through_views(chain):
    whole, on_chip, views, positions = chain

    def body(x, values):
        base = nl.load(x) if on_chip else x
        nisa.dma_copy(viewed(base, views), values)
        return base

    expected = np.where(np.isin(whole, positions), -1 - whole, whole)
    assert_same(on_tensors(body, whole.copy(), -1 - positions), expected)


@seeded
@given(
    st.lists(st.tuples(st.integers(-4, 9), st.integers(1, 4)), min_size=1, max_size=3),
    st.integers(0, 39),
    st.booleans(),
)
def test_access_patterns_stay_inside_a_row(pattern, offset, on_chip):
    def body(x):
        return (nl.load(x) if on_chip else x[:1]).ap([(40, 3 if on_chip else 1), *pattern], offset=offset)

    whole, steps = numbered(3, 40), np.indices([count for _, count in pattern])
    positions = offset + sum(stride * step for (stride, _), step in zip(pattern, steps, strict=True))
    if positions.min() < 0 or (on_chip and positions.max() >= 40):
        with refused("P21"):
            on_tensors(body, whole)
    else:
        assert_same(on_tensors(body, whole), whole[:, positions] if on_chip else positions[None])


CUBE = numbered(4, 6, 8)


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (lambda t: t[..., 3], CUBE[..., 3]),
        (lambda t: t[:, nl.ds(2, 3)], CUBE[:, 2:5]),
        (lambda t: t.slice(2, 1, 8, 3), CUBE[:, :, 1::3]),
        (lambda t: t.select(1, 4), CUBE[:, 4]),
        (lambda t: t[:, 2:3].squeeze_dim(1), CUBE[:, 2]),
        (lambda t: t[:, 1:, 2:].view(nl.int16), CUBE.view(np.int16)[:, 1:, 4:]),
        (lambda t: t.view(nl.uint8).reinterpret_cast(nl.int32), CUBE),
        (lambda t: t.ap([[96, 4], [2, 8]], offset=16, dtype=nl.int16), CUBE[:, 1]),
        (
            lambda t: t.rearrange(("p", ("a", "b"), "c"), ("p", "c", "b", "a"), {"a": 2}),
            CUBE.reshape(4, 2, 3, 8).swapaxes(1, 3),
        ),
        (
            lambda t: t.rearrange(("p", ("a", "b"), "c"), ("p", ("b", "c"), "a"), {"b": 3}),
            CUBE.reshape(4, 2, 24).swapaxes(1, 2),
        ),
    ],
)
@pytest.mark.parametrize("run", [on_tensors, on_tiles])
def test_named_views(run, view, expected):
    assert_same(run(view, CUBE), expected)


def test_what_a_view_says_about_itself():
    def body(x, index):
        part = x[1:3, :, 2:6]
        assert (part.shape, part.strides, part.offset, part.ndim, part.size) == ((2, 6, 4), (48, 8, 1), 50, 3, 48)
        assert part.get_pattern() == [[48, 2], [8, 6], [1, 4]]
        assert [view.is_contiguous() for view in (x, x[:, 1:3], part, x.permute((0, 2, 1)))] == [
            True,
            True,
            False,
            False,
        ]
        assert [view.is_indirect() for view in (x, x.select(1, index))] == [False, True]
        return x

    on_tiles(body, CUBE, column(0, dtype=np.int32))


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (lambda x, at: x.select(0, at[:1]), CUBE[3]),
        (lambda x, at: x[1:, nl.ds(at[:1], 2), 4:], CUBE[1:, 3:5, 4:]),
        (lambda x, at: x.vector_select(0, at)[:, 2:, ::2], CUBE[[3, 0, 2], 2:, ::2]),
        (lambda x, at: nl.copy(nl.load(x).select(1, at[:1])), CUBE[:, 3]),
    ],
)
def test_run_time_indices(view, expected):
    def body(x, index):
        tile = nl.ndarray(expected.shape, x.dtype)
        nisa.dma_copy(tile, view(x, nl.load(index)))
        return tile

    assert_same(on_tensors(body, CUBE, column(3, 0, 2, dtype=np.int32)), expected)


# .indirect(): each group of 16 partitions has 20 distinct offsets, stored down the columns of its part of OFFSETS.
DATA = floats(32, 40)
LISTS = [np.random.default_rng(group).permutation(40)[:32] for group in range(2)]
OFFSETS = np.vstack([offsets.reshape(2, 16).T for offsets in LISTS]).astype(np.uint16)
CHOSEN = np.arange(32)[:, None], np.repeat(LISTS, 16, axis=0)[:, :20]


def on_trn3(body):
    return on_tiles(body, DATA, OFFSETS, target="trn3")


def test_an_engine_gathers_columns():
    def body(x, offsets):
        doubled, largest = nl.ndarray((32, 20), x.dtype), nl.ndarray((32, 1), x.dtype)
        nisa.activation(doubled, nl.copy, x.indirect(offsets, 20), scale=2.0)
        nisa.tensor_reduce(largest, nl.maximum, x.indirect(offsets, 20), axis=1)
        return doubled, largest, nl.copy(x[:16].indirect(offsets[:16]))

    doubled, largest, whole_list = on_trn3(body)
    assert_same(doubled, 2 * DATA[CHOSEN])
    assert_same(largest, DATA[CHOSEN].max(1, keepdims=True))
    assert_same(whole_list, DATA[:16, LISTS[0]])


def test_an_engine_scatters_columns():
    def body(x, offsets):
        nisa.tensor_scalar(x.indirect(offsets, 20), x.indirect(offsets, 20), nl.add, 1.0)
        return x

    expected = DATA.copy()
    expected[CHOSEN] += 1
    assert_same(on_trn3(body), expected)


def test_the_tensor_engine_shares_offsets_among_32_partitions():
    def body(x, offsets):
        result = nl.zeros((3, 40), nl.float32, nl.psum)
        nisa.nc_matmul(result[:, :33], x[:, :3], x.indirect(offsets, 33), accumulate=False)
        return result[:, :33]

    data = integers(-7, 8, 32, 40)
    result = on_tiles(body, data.astype(BF16), OFFSETS, target="trn3")
    assert_same(result, data[:, :3].T @ data[:, OFFSETS.flatten("F")[:33]])


def psum(*shape):
    return nl.ndarray(shape, nl.float32, nl.psum)


def placed(tile, partition):
    result = nl.ndarray(tile.shape, tile.dtype, address=(partition, 1024))
    nisa.dma_copy(result, tile)
    return result


@pytest.mark.parametrize(
    ("rule", "words", "body"),
    [
        ("M10", "pass num_elem", lambda x, at: nl.copy(x.indirect(at))),
        ("M10", "32 rows", lambda x, at: nl.copy(x.indirect(at[:16], 8))),
        ("M10", "integers", lambda x, at: nl.copy(x.indirect(x, 8))),
        ("M10", "outside", lambda x, at: nl.copy(x[:, :8].indirect(at, 20))),
        ("M10", "sliced", lambda x, at: x.indirect(at, 20)[:, 2:]),
        ("M10", "permuted", lambda x, at: x.indirect(at, 20).reshape((32, 4, 5)).permute((0, 2, 1))),
        ("M10", "data2", lambda x, at: nisa.tensor_tensor(x[:, :8], x[:, :8], x.indirect(at, 8), nl.add)),
        ("M10", "reciprocal", lambda x, at: nisa.reciprocal(x[:, :8], x.indirect(at, 8))),
        ("M10", "DMA", lambda x, at: nisa.dma_copy(x[:, :8], x.indirect(at, 8))),
        ("M10", "GpSimd", lambda x, at: nisa.tensor_copy(x[:, :8], x.indirect(at, 8), nisa.engine.gpsimd)),
        ("M10", "PSUM", lambda x, at: nisa.activation(psum(32, 40).indirect(at, 8), nl.copy, x[:, :8])),
        ("M2", "partition 16", lambda x, at: nl.copy(x[:16].indirect(at[16:], 8))),
        ("M2", "place it at 0", lambda x, at: nl.copy(placed(x, 0).indirect(placed(at, 32), 8))),
        ("T1", "16-bit", lambda x, at: nisa.nc_matmul(psum(40, 8), x, x.indirect(at, 8), accumulate=False)),
    ],
)
def test_indirect_refusals(rule, words, body):
    with refused(rule, words):
        on_trn3(body)


def test_indirect_needs_trn3():
    with refused("G9"):
        on_tiles(lambda x, at: nl.copy(x.indirect(at, 8)), DATA, OFFSETS)


def test_a_matmul_may_overwrite_scattered_columns_but_adding_to_them_is_not_emulated():
    def body(x, offsets, accumulate=False):
        result, identity = nl.zeros((32, 40), nl.float32, nl.psum), nl.shared_identity_matrix(32, nl.float32)
        nisa.nc_matmul(result.indirect(offsets, 16), identity, x[:, :16], accumulate=accumulate)
        return result

    expected = np.zeros((32, 40))
    expected[:, OFFSETS[:16, 0]] = DATA[:, :16]
    assert_same(on_trn3(body), expected)
    with pytest.raises(emulator.NotEmulatedError, match="accumulate=False"):
        on_trn3(lambda x, offsets: body(x, offsets, True))
