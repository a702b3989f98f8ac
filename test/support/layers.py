"""Runs the layers' kernels on the catalogue's inputs, and judges them by its oracles."""

import ml_dtypes
import numpy as np

from nki_samples._catalogue import CATALOGUE, ROPES, ROW_KERNELS, Workload

ROPE_NAMES = [entry.name for entry in ROPES]
ROW_NAMES = [entry.name for entry in ROW_KERNELS]
LAUNCHES = [("trn1", 1), ("trn2", 1), ("trn2", 2), ("trn3", 2)]
BFLOAT16 = ml_dtypes.bfloat16


def check(launch, name, target="trn2", lnc=1, **workload):
    case = CATALOGUE[name].case(Workload(**workload))
    results = launch(CATALOGUE[name].kernel, target, lnc)(*case.args, **case.kwargs)
    assert [str(verdict) for verdict in case.judge(results) if not verdict.passed] == []
    return results


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)
