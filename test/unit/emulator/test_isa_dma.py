"""What the DMA instructions move, on one core and between two."""

import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest

from nki_samples import emulator

from support.instructions import BF16, assert_same, column, floats, integers, on_tensors, refused

TABLE, ROWS = floats(10, 6), floats(4, 6, seed=1)
INDEX, WILD = column(7, 0, 9, 3, dtype=np.int32), column(7, 10, -1, 3, dtype=np.int32)
SKIP = nisa.oob_mode.skip


def rows_of(table, index):
    return table.ap([[6, 4], [1, 6]], vector_offset=nl.load(index))


def test_a_copy_keeps_row_major_order_and_casts_through_fp32():
    def body(x):
        tile = nl.ndarray((2, 2), nl.int8)
        nisa.dma_copy(tile, x)
        return tile

    assert_same(on_tensors(body, np.array([0.5, 1.5, -300, 2.6], np.float32)), [[0, 2], [-128, 3]])


def test_a_zero_stride_broadcasts_across_partitions():
    assert_same(on_tensors(lambda x: nl.load(x.ap([[0, 128], [1, 6]], offset=12)), TABLE), TABLE[[2] * 128])


def test_a_gather_may_repeat_rows():
    result = on_tensors(lambda table, index: nl.load(rows_of(table, index)), TABLE, column(9, 2, 2, 0, dtype=np.uint32))
    assert_same(result, TABLE[[9, 2, 2, 0]])


def test_a_gather_skips_rows_out_of_bounds():
    def body(table, index):
        tile = nl.ones((4, 6), nl.float32)
        nisa.dma_copy(tile, rows_of(table, index), oob_mode=SKIP)
        return tile

    assert_same(on_tensors(body, TABLE, WILD), [TABLE[7], np.ones(6), np.ones(6), TABLE[3]])


def test_a_scatter_skips_rows_out_of_bounds():
    def body(table, index, rows):
        nisa.dma_copy(rows_of(table, index), nl.load(rows), oob_mode=SKIP)
        return table

    expected = TABLE.copy()
    expected[[7, 3]] = ROWS[[0, 3]]
    assert_same(on_tensors(body, TABLE.copy(), WILD, ROWS), expected)


@pytest.mark.parametrize(("index", "expected"), [(2, np.arange(20, 28)), (5, np.zeros(8))])
def test_a_scalar_offset_counts_slices_of_its_dimension(index, expected):
    def body(x, at):
        tile = nl.zeros((1, 8), nl.int32)
        nisa.dma_copy(tile, x.ap([[8, 1], [1, 8]], offset=12, scalar_offset=nl.load(at), indirect_dim=1), oob_mode=SKIP)
        return tile

    assert_same(
        on_tensors(body, np.arange(60, dtype=np.int32).reshape(5, 3, 4), column(index, dtype=np.int32)), [expected]
    )


@pytest.mark.parametrize(
    ("shape", "order"), [((16, 5), (1, 0)), ((16, 2, 5), (2, 1, 0)), ((16, 2, 3, 5), (3, 1, 2, 0))]
)
def test_dma_transpose(shape, order):
    def body(x):
        tile = nl.ndarray(tuple(shape[axis] for axis in order), x.dtype)
        nisa.dma_transpose(tile, x)
        return tile

    data = floats(*shape).astype(BF16)
    assert_same(on_tensors(body, data), data.transpose(order))


def test_a_gathered_transpose_reads_its_indices_column_by_column():
    def body(table, index):
        tile = nl.ndarray((6, 256), table.dtype)
        nisa.dma_transpose(tile, table.ap([[6, 256], [1, 6]], vector_offset=nl.load(index)))
        return tile

    table, index = TABLE.astype(BF16), integers(0, 10, 128, 2, dtype=np.uint32)
    assert_same(on_tensors(body, table, index), table[[*index[:, 0], *index[:, 1]]].T)


def test_dma_compute_adds_in_fp32():
    def body(first, second, third):
        result = nl.ndarray((2, 2), nl.bfloat16, nl.shared_hbm)
        nisa.dma_compute(result, [first, nl.load(second), third], nl.add, scales=[1.0, 1.0, 1.0])
        return result

    result = on_tensors(body, np.full((2, 2), 256, BF16), np.ones((4, 1), BF16), np.array([1, 3, 5, 7], np.int8))
    assert_same(result, [[258, 260], [262, 264]])


def test_dma_compute_gathers_onto_a_tile():
    def body(table, index, rows):
        tile = nl.load(rows)
        nisa.dma_compute(tile, [rows_of(table, index), tile], nl.add, oob_mode=SKIP)
        return tile

    assert_same(on_tensors(body, TABLE, WILD, ROWS), [ROWS[0] + TABLE[7], ROWS[1], ROWS[2], ROWS[3] + TABLE[3]])


def add_to_rows(table, index, rows, **changes):
    chosen = rows_of(table, index)
    nisa.dma_compute(**{"dst": chosen, "srcs": [chosen, nl.load(rows)], "reduce_op": nl.add} | changes)
    return table


def test_dma_compute_adds_to_scattered_rows_and_may_skip_one_index_twice():
    expected = TABLE.copy()
    expected[[7, 3]] += ROWS[[0, 3]]
    index = column(7, 10, 10, 3, dtype=np.int32)
    assert_same(on_tensors(lambda *tensors: add_to_rows(*tensors, oob_mode=SKIP), TABLE.copy(), index, ROWS), expected)


@pytest.mark.parametrize(
    ("words", "index", "changes"),
    [
        ("row twice", column(7, 0, 7, 3, dtype=np.int32), {}),
        ("outside", WILD, {}),
        ("nl.add", INDEX, {"reduce_op": nl.maximum}),
        ("scales", INDEX, {"scales": [1.0, 2.0]}),
        ("unique_indices", INDEX, {"unique_indices": False}),
        ("1 to 16", INDEX, {"srcs": []}),
    ],
)
def test_dma_compute_refuses_arguments(words, index, changes):
    with refused("M10", words):
        on_tensors(lambda *tensors: add_to_rows(*tensors, **changes), TABLE.copy(), index, ROWS)


@pytest.mark.parametrize(
    ("rule", "sources"),
    [
        ("M10", lambda table, index, tile: [tile] * 17),
        ("M10", lambda table, index, tile: [rows_of(table, index), table[:4]]),
        ("M10", lambda table, index, tile: [table[nl.ds(nl.load(index[:1]), 4)], tile]),
        ("M11", lambda table, index, tile: [table, tile]),
        ("M5", lambda table, index, tile: [tile, nl.zeros((4, 6), nl.float32, nl.psum)]),
    ],
)
def test_dma_compute_refuses_sources(rule, sources):
    def body(table, index):
        tile = nl.zeros((4, 6), nl.float32)
        nisa.dma_compute(tile, sources(table, index, tile), nl.add)

    with refused(rule):
        on_tensors(body, TABLE, INDEX)


def test_sendrecv_swaps_tiles():
    def kernel(x):
        rank = nl.program_id()
        result, received = nl.ndarray(x.shape, x.dtype, nl.shared_hbm), nl.ndarray(x.shape[1:], x.dtype)
        nisa.sendrecv(nl.load(x[rank]), received, send_to_rank=1 - rank, recv_from_rank=1 - rank, pipe_id=0)
        nl.store(result[rank], received)
        return result

    data = floats(2, 4, 3)
    assert_same(emulator.simulate(kernel, "trn2", lnc=2, strict=True)(data), data[::-1])


def test_after_a_barrier_each_core_reads_what_the_other_stored():
    def kernel(x):
        rank = nl.program_id()
        shared, result = (nl.ndarray(x.shape, x.dtype, nl.shared_hbm) for _ in range(2))
        nisa.dma_copy(shared[rank], x[rank])
        nisa.core_barrier(shared, (0, 1))
        nisa.dma_copy(result[rank], shared[1 - rank])
        return result

    data = floats(2, 4, 3)
    assert_same(emulator.simulate(kernel, "trn2", lnc=2, strict=True)(data), data[::-1])
