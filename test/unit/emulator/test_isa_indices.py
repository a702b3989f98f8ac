"""The instructions that search, gather and shuffle."""

import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest

from support.instructions import BF16, InPsum, Out, assert_same, floats, integers, issue, on_tiles, refused

X = floats(32, 20)
TIED = np.array([[1, 2, 3, 4, 8, 8, 8, 8, 8, 8, 8]], np.float32)
WANTED = np.array([[3, 8, 8, 8, 8, 8, 8, 8]], np.float32)
POSITIONS = integers(0, 20, 32, 7, dtype=np.uint32)
SNAKES = integers(0, 17, 32, 2, dtype=np.uint16)
SPARSE = integers(0, 2, 32, 8)
ROTATION = [(row + 5) % 32 for row in range(32)]
UNTOUCHED = np.full((32, 20), 999, np.float32)

GOOD = {
    nisa.max8: {"dst": Out((32, 8)), "src": X},
    nisa.nc_find_index8: {"dst": Out((1, 8), "uint32"), "data": TIED, "vals": WANTED},
    nisa.nc_match_replace8: {"dst": Out(TIED.shape), "data": TIED, "vals": WANTED, "imm": -1.0},
    nisa.nc_n_gather: {"dst": Out((32, 7)), "data": X, "indices": POSITIONS},
    nisa.local_gather: {"dst": Out((32, 32)), "src_buffer": X, "index": SNAKES},
    nisa.nonzero_with_count: {"dst": Out((32, 9), "int32", start=UNTOUCHED[:, :9]), "src": SPARSE},
    nisa.sequence_bounds: {"dst": Out((1, 2, 8), "int32"), "segment_ids": SPARSE[:1]},
    nisa.topk: {
        "val_dst": Out((32, 20), "bfloat16", start=0 * UNTOUCHED), "idx_dst": Out((32, 20), "uint32", start=UNTOUCHED),
        "src": X[:, :3].astype(BF16), "n": 42,
    },
    nisa.nc_stream_shuffle: {"dst": Out(X.shape), "src": X, "shuffle_mask": ROTATION},
}  # fmt: skip


def run(instruction, **changes):
    return issue(instruction, **GOOD[instruction] | changes)


def test_max8():
    assert_same(run(nisa.max8, src=X.reshape(32, 4, 5)), [sorted(row, reverse=True)[:8] for row in X.tolist()])
    assert_same(run(nisa.max8, dst=Out((1, 8)), src=TIED), [[8] * 7 + [4]])


def test_find_index8_pairs_equal_values_in_rising_order():
    assert_same(run(nisa.nc_find_index8), [[2, 4, 5, 6, 7, 8, 9, 10]])


@pytest.mark.parametrize(("dtype", "missing"), [("uint16", 0xFFFF), ("uint32", 0xFFFFFFFF)])
def test_find_index8_marks_what_is_missing(dtype, missing):
    result = run(nisa.nc_find_index8, dst=Out((1, 8), dtype), vals=np.array([[4, 4, 9, 1, 8, 0, 2, 8]], np.float32))
    assert_same(result, [[3, missing, missing, 0, 4, missing, 1, 5]])


def test_match_replace8_pairs_equal_values_in_falling_order():
    values, positions = run(nisa.nc_match_replace8, dst_idx=Out((1, 8), "uint32"))
    assert_same(values, [[1, 2, -1, 4] + [-1] * 7])
    assert_same(positions, [[2, 10, 9, 8, 7, 6, 5, 4]])


def test_match_replace8_replaces_one_match_for_each_value():
    result = run(nisa.nc_match_replace8, vals=np.array([[8, 8, 1, 1, 9, 9, 9, 9]], np.float32))
    assert_same(result, [[-1, 2, 3, 4, -1, -1, 8, 8, 8, 8, 8]])


def test_the_searches_combine_into_a_sort_of_the_longest_row():
    def body(x):
        values, positions = nl.ndarray((2, 16), nl.float32), nl.ndarray((2, 16), nl.uint32)
        for eight in (nl.ds(0, 8), nl.ds(8, 8)):
            nisa.max8(values[:, eight], x)
            nisa.nc_match_replace8(x, x, values[:, eight], -np.inf, positions[:, eight])
        return positions

    data = floats(2, 16384)
    data[0, -1] = 10
    assert_same(on_tiles(body, data), np.argsort(-data)[:, :16])


def test_nc_n_gather_moves_bits():
    data = integers(0, 2**32, 32, 4, 5, dtype=np.uint32)
    expected = [[row.flat[at] for at in wanted] for row, wanted in zip(data, POSITIONS, strict=True)]
    assert_same(run(nisa.nc_n_gather, dst=Out((32, 7), "uint32"), data=data), expected)


@pytest.mark.parametrize(("run_length", "count"), [(1, None), (4, 19)])
def test_local_gather(run_length, count):
    expected = [
        [
            X[row, SNAKES[row // 16 * 16 + at % 16, at // 16] + step]
            for at in range(count or 32)
            for step in range(run_length)
        ]
        for row in range(32)
    ]
    result = run(nisa.local_gather, dst=Out(np.shape(expected)), num_elem_per_idx=run_length, num_valid_indices=count)
    assert_same(result, expected)


@pytest.mark.filterwarnings("ignore:.*N9")
def test_an_index_beyond_the_tile_gives_an_undefined_value():
    with pytest.warns(match="N13"), refused("M7", "beyond the 20 elements"):
        run(nisa.nc_n_gather, strict=False, indices=POSITIONS + 1)


@pytest.mark.parametrize("rows", [1, 32])
def test_nonzero_with_count_uses_every_sixteenth_partition(rows):
    expected = UNTOUCHED[:rows, :9].copy()
    for row in range(0, rows, 16):
        found = [100 + at for at in range(8) if SPARSE[row, at]]
        expected[row] = found + [-7] * (8 - len(found)) + [len(found)]
    dst = Out((rows, 9), "int32", start=UNTOUCHED[:rows, :9])
    assert_same(run(nisa.nonzero_with_count, dst=dst, src=-SPARSE[:rows], index_offset=100, padding_val=-7), expected)


@pytest.mark.parametrize(
    ("ids", "starts", "ends"),
    [
        ([0, 1, 1, 2, 2, 2, 0, 3, 3], [9, 1, 1, 3, 3, 3, 9, 7, 7], [-1, 3, 3, 6, 6, 6, -1, 9, 9]),
        ([5, 5, 2, 5], [0, 0, 2, 3], [2, 2, 3, 4]),
        ([4], [0], [1]),
    ],
)
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_sequence_bounds(ids, starts, ends, dtype):
    result = run(nisa.sequence_bounds, dst=Out((1, 2, len(ids)), dtype), segment_ids=np.array([ids], dtype))
    assert_same(result, [[starts, ends]])


def test_topk_reads_and_writes_snakes():
    values, positions = run(nisa.topk)
    for group in (slice(0, 16), slice(16, 32)):
        row = X[group, :3].astype(BF16).astype(float).flatten("F")[:42]
        best = sorted(range(42), key=lambda at: -row[at])[:20][::-1]
        assert_same(values[group].flatten("F")[:20], row[best])
        assert_same(positions[group].flatten("F"), best + [999] * 300)


def test_a_shuffle_repeats_in_each_quadrant_and_works_in_place():
    def body(x):
        nisa.nc_stream_shuffle(x, x, [255, *ROTATION[1:]])
        return x

    data = floats(64, 3).astype(BF16)
    expected = np.roll(data.reshape(2, 32, 3), -5, axis=1).reshape(64, 3)
    expected[::32] = data[::32]
    assert_same(on_tiles(body, data), expected)


def test_a_shuffle_broadcasts_one_partition():
    assert_same(run(nisa.nc_stream_shuffle, src=X[:1], shuffle_mask=[0] * 32), X[[0] * 32])


def test_a_wide_shuffle_cannot_start_inside_its_span():
    with refused("M2", "multiple of 64"):
        on_tiles(lambda x: nisa.nc_stream_shuffle(x[0:64], x[32:33], [0] * 32), floats(64, 2))


@pytest.mark.parametrize(
    ("instruction", "rule", "changes"),
    [
        (nisa.max8, "N12", {"src": X[:, :7]}),
        (nisa.max8, "N12", {"src": floats(1, 16385), "dst": Out((1, 8))}),
        (nisa.max8, "N12", {"dst": Out((32, 4))}),
        (nisa.nc_find_index8, "N13", {"dst": Out((1, 8), "int32")}),
        (nisa.nc_find_index8, "N12", {"vals": TIED}),
        (nisa.nc_match_replace8, "N13", {"dst_idx": Out((1, 8))}),
        (nisa.nc_match_replace8, "M3", {"dst": Out((1, 8))}),
        (nisa.nc_n_gather, "N13", {"indices": POSITIONS.astype(np.int32)}),
        (nisa.nc_n_gather, "N13", {"dst": Out((32, 7), "bfloat16")}),
        (nisa.nc_n_gather, "M5", {"data": InPsum(X)}),
        (nisa.local_gather, "N13", {"index": SNAKES.astype(np.uint32)}),
        (nisa.local_gather, "N13", {"num_elem_per_idx": 3}),
        (nisa.local_gather, "N13", {"num_valid_indices": 33}),
        (nisa.local_gather, "N13", {"index": np.zeros((32, 257), np.uint16)}),
        (nisa.local_gather, "M3", {"num_valid_indices": 16}),
        (nisa.local_gather, "M2", {"dst": Out((8, 32)), "src_buffer": X[:8], "index": SNAKES[:8]}),
        (nisa.nonzero_with_count, "G8", {"target": "trn1"}),
        (nisa.nonzero_with_count, "M3", {"dst": Out((32, 8), "int32")}),
        (nisa.nonzero_with_count, "N13", {"src": SPARSE.astype(np.uint8)}),
        (nisa.sequence_bounds, "M3", {"dst": Out((2, 2, 8), "int32"), "segment_ids": SPARSE[:2]}),
        (nisa.sequence_bounds, "N13", {"segment_ids": SPARSE[:1] - 1}),
        (nisa.topk, "N13", {"src": X[:, :3]}),
        (nisa.topk, "N12", {"n": 49}),
        (nisa.topk, "N12", {"n": 19}),
        (nisa.nc_stream_shuffle, "M2", {"shuffle_mask": [0] * 31}),
        (nisa.nc_stream_shuffle, "M2", {"shuffle_mask": [32] * 32}),
        (nisa.nc_stream_shuffle, "M2", {"src": X[:16]}),
        (nisa.nc_stream_shuffle, "N5", {"dst": Out(X.shape, "bfloat16")}),
        (nisa.nc_stream_shuffle, "M3", {"dst": Out((32, 10))}),
    ],
)
def test_refusals(instruction, rule, changes):
    with refused(rule):
        run(instruction, **changes)
