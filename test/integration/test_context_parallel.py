"""Context-parallel attention in two and in four processes, against one process."""

from functools import partial
from itertools import combinations

import pytest
import torch

import nki_samples.torch as ops

from support.ranks import run_ranks
from support.torch_attention import assert_matches, formula, operands, randn, results

LENGTH = 48


def make_cases():
    torch.manual_seed(0)
    grouped = operands(2, 2, 1, LENGTH) | {"enable_gqa": True}
    tags = {"key_mask": torch.arange(LENGTH) >= torch.tensor([[0], [15]]), "segment_ids": torch.arange(LENGTH) // 20}
    return {
        "bidirectional": grouped,
        "causal": grouped | {"is_causal": True, "scale": 0.5},
        "padded and packed": grouped | tags | {"is_causal": True},
        "window, softcap and sinks": grouped | {"sliding_window": 14, "softcap": 2.0, "sinks": randn(2)},
        "causal with sinks": grouped | {"is_causal": True, "sinks": randn(2)},
        "two-sided window": grouped | {"window": (3, 13)},
        "bfloat16": operands(1, 2, 2, LENGTH, dtype=torch.bfloat16) | {"is_causal": True},
    }


CASES = make_cases()


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request, tmp_path_factory):
    return run_ranks(request.param, tmp_path_factory.mktemp("ranks"), CASES)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_one_process(ranks, name):
    assert_matches(ranks[0][name], CASES[name])
    if name != "bfloat16":
        torch.testing.assert_close(ranks[-1][name], results(ops.scaled_dot_product_attention, CASES[name]))


def test_subgroups_of_one_and_of_three(ranks):
    for rank in ranks:
        assert_matches(rank["subgroup"], CASES["causal"])


def test_dropout_is_the_same_in_both_passes_and_independent_between_blocks(ranks):
    found, chunks = ranks[0]["dropout"], 2 * len(ranks)
    keep = found["shown"]["o"] != 0
    assert_matches(found["results"], found["arguments"], partial(formula, keep=keep * 2.0))
    blocks = keep.view(chunks, 8, chunks, 8).transpose(1, 2).reshape(-1, 64)
    assert 0.45 < keep.float().mean() < 0.55 and not any(torch.equal(*pair) for pair in combinations(blocks, 2))


def test_causal_work_is_balanced_at_every_step(ranks):
    causal, full = (torch.tensor([rank["work"][is_causal] for rank in ranks]) for is_causal in (True, False))
    assert causal.shape == (len(ranks), len(ranks))
    assert (causal.amax(0) < 1.1 * causal.amin(0)).all() and causal.sum() < 0.65 * full.sum()


def test_a_mismatch_is_an_error_on_every_rank(ranks):
    last = len(ranks) - 1
    expected = {
        "length": "q (1, 2, 6, 8)",
        "heads": "q (1, 4, 20, 8)",
        "dtype": "torch.bfloat16",
        "option": "causal=True",
        "mask": "key_mask (1, 20)",
        "gradient": "with gradients",
        "own shapes": "(1, 2, 20, 9)",
        "odd length": "the shard has 7 tokens",
        "gather": "shape (4, 3)",
    }
    for rank in ranks:
        for name, cause in expected.items():
            assert cause in rank["faults"][name].partition(f"rank {last} has")[2]
        assert f"need a multiple of {2 * len(ranks)}" in rank["faults"]["shard"]


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ops.context_parallel_attention(**operands())
