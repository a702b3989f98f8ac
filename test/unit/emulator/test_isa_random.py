"""The generators. Their bits are the emulator's own, so these test what AWS documents: repeatability and spread."""

import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest

from support.instructions import BF16, InPsum, Out, assert_same, column, floats, integers, issue, on_tiles, refused

GPSIMD, VECTOR = nisa.engine.gpsimd, nisa.engine.vector
SEEDS = column(1, 2, dtype=np.int32).T


def drawn(shape=(128, 64), dtype=nl.uint32, engine=VECTOR):
    tile = nl.ndarray(shape, dtype)
    nisa.rng(tile, engine)
    return tile


def seeded(seed, **options):
    nisa.set_rng_seed(seed)
    return drawn(**options)


def assert_share(hits, expected):
    """Within five standard deviations of a binomial share."""
    assert abs(hits.mean() - expected) <= 5 * np.sqrt(expected * (1 - expected) / hits.size)


def assert_unrelated(first, second):
    for bit in range(32):
        assert_share((first ^ second) >> bit & 1, 0.5)


@pytest.mark.parametrize("engine", [VECTOR, GPSIMD])
def test_bits_are_even_and_unrelated_to_their_neighbours(engine):
    words, later = on_tiles(lambda: (drawn(engine=engine), drawn(engine=engine)))
    assert_unrelated(words, np.uint32(0))
    assert_unrelated(words, later)
    assert_unrelated(words[1:], words[:-1])
    assert_unrelated(words[:, 1:], words[:, :-1])


def test_a_seed_repeats_its_stream():
    first, other, again = on_tiles(lambda s: [seeded(s[:, at : at + 1]) for at in (0, 1, 0)], SEEDS, target="trn1")
    assert_same(again, first)
    assert_unrelated(first, other)
    assert_unrelated(first[1:], first[:-1])


def test_narrow_types_take_the_low_bits():
    words, small = on_tiles(lambda s: [seeded(s, dtype=dtype) for dtype in (nl.uint32, nl.uint8)], SEEDS[:, :1])
    assert_same(small, words % 256)


@pytest.mark.parametrize(("engine", "width"), [(GPSIMD, 6), (VECTOR, 24)])
def test_a_saved_state_resumes_its_stream(engine, width):
    def body(seeds):
        unchanged, saved = nl.empty_like(seeds), nl.empty_like(seeds)
        nisa.rand_set_state(seeds, engine)
        nisa.rand_get_state(unchanged, engine)
        before = drawn(engine=engine)
        nisa.rand_get_state(saved, engine)
        after = drawn(engine=engine)
        nisa.rand_set_state(saved, engine)
        return unchanged, before, after, drawn(engine=engine)

    seeds = integers(0, 2**32, 128, width, dtype=np.uint32)
    seeds[1] = seeds[0]
    unchanged, before, after, resumed = on_tiles(body, seeds, target="trn3")
    assert_same(unchanged, seeds)
    assert_same(resumed, after)
    assert_same(before[1], before[0])
    assert_unrelated(before, after)


def test_rand2_fills_each_partitions_range_evenly():
    low = column(-3, 10)
    fractions = (issue(nisa.rand2, "trn3", dst=Out((2, 4000)), min=low, max=12.0) - low) / (12 - low)
    assert fractions.min() >= 0 and fractions.max() <= 1
    for share in (0.1, 0.5, 0.9):
        assert_share(fractions < share, share)


def test_dropout_zeroes_each_partitions_share_and_does_not_rescale():
    data, rates = floats(4, 4000).astype(BF16), column(0, 0.25, 0.9, 1)
    result = issue(nisa.dropout, dst=Out(data.shape, "bfloat16"), data=data, prob=rates)
    assert_same(result, np.where(result == 0, result, data))
    for row, rate in zip(result, rates[:, 0], strict=True):
        assert_share(row == 0, rate)


def test_dropout_keeps_large_integers_exact():
    result = issue(nisa.dropout, dst=Out((1, 99), "int32"), data=np.full((1, 99), 2**24 + 1, np.int32), prob=0.5)
    assert set(result[0]) == {0, 2**24 + 1}


WORDS, STATE, DATA = Out((4, 6), "uint32"), np.ones((4, 6), np.uint32), floats(4, 6)


@pytest.mark.parametrize(
    ("instruction", "rule", "arguments"),
    [
        (nisa.rng, "G10", {"dst": WORDS, "engine": GPSIMD, "target": "trn1"}),
        (nisa.rng, "G10", {"dst": WORDS, "engine": nisa.engine.scalar}),
        (nisa.rng, "M5", {"dst": WORDS._replace(buffer=nl.psum), "engine": GPSIMD}),
        (nisa.rng, "R1", {"dst": Out((4, 6))}),
        (nisa.rand2, "G9", {"dst": WORDS, "min": 0.0, "max": 1.0}),
        (nisa.rand2, "R1", {"dst": WORDS, "min": 1.0, "max": 1.0, "target": "trn3"}),
        (nisa.rand2, "R1", {"dst": WORDS, "min": column(0, 0, 2, 0), "max": 1.0, "target": "trn3"}),
        (nisa.set_rng_seed, "R1", {"src_seeds": SEEDS}),
        (nisa.set_rng_seed, "R1", {"src_seeds": column(1, dtype=np.uint16)}),
        (nisa.rand_set_state, "G11", {"src_seeds": STATE, "target": "trn1"}),
        (nisa.rand_set_state, "R5", {"src_seeds": STATE, "engine": VECTOR, "target": "trn3"}),
        (nisa.rand_set_state, "R5", {"src_seeds": DATA}),
        (nisa.rand_set_state, "M5", {"src_seeds": InPsum(np.tile(STATE, 4)), "engine": VECTOR, "target": "trn3"}),
        (nisa.rand_get_state, "G11", {"dst": Out((4, 24), "uint32"), "engine": VECTOR}),
        (nisa.dropout, "R2", {"dst": WORDS, "data": DATA, "prob": 0.5}),
        (nisa.dropout, "R2", {"dst": WORDS, "data": STATE, "prob": 1.5}),
        (nisa.dropout, "N2", {"dst": WORDS, "data": STATE, "prob": column(0, 0, 0, 0, dtype=BF16)}),
    ],
)
def test_refusals(instruction, rule, arguments):
    with refused(rule):
        issue(instruction, **arguments)
