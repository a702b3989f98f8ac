"""How long the emulator takes on this machine, against a plain NumPy loop over the same tiles in the same run.

    python benchmarks/emulator_speed.py

These times are measured, and are the host's, not a Trainium's. Exits 1 on a missed target.
"""

from __future__ import annotations

import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np

from nki_samples import emulator
from nki_samples._catalogue import CATALOGUE, Workload

TOKENS, ROWS, KEYS, REPEATS = 8192, 128, 512, 7
FORWARD = CATALOGUE["flash_fwd"]


def plain_loop(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Causal online softmax in fp32, over the non-empty 128 x 512 tiles."""
    o, scale = np.empty_like(q), np.float32(q.shape[1] ** -0.5)
    for row in range(0, len(q), ROWS):
        peak, total, acc = np.float32(-np.inf), np.float32(0), np.float32(0)
        for key in range(0, row + ROWS, KEYS):
            scores = q[row : row + ROWS] @ k[key : key + KEYS].T * scale
            if key + KEYS > row:
                scores[np.arange(key, key + KEYS) > np.arange(row, row + ROWS)[:, None]] = -np.inf
            new_peak = np.maximum(peak, scores.max(axis=1, keepdims=True))
            weights, shrink, peak = np.exp(scores - new_peak), np.exp(peak - new_peak), new_peak
            total = total * shrink + weights.sum(axis=1, keepdims=True)
            acc = acc * shrink + weights @ v[key : key + KEYS]
        o[row : row + ROWS] = acc / total
    return o


def launch(how: Callable, tokens: int) -> Callable:
    case = FORWARD.case(Workload(seq=tokens), shapes_only=how is emulator.profile)
    return partial(how(FORWARD.kernel, "trn2", 1), *case.args, **case.kwargs)


def best_seconds(runs: dict[str, Callable]) -> dict[str, float]:
    """The runs take turns, so that a busy spell of the machine hits them alike."""
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(REPEATS):
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - started)
    return best


def peak_bytes_per_instruction(tokens: int) -> tuple[int, float]:
    tracemalloc.start()
    count = sum(launch(emulator.profile, tokens)().instructions.values())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return count, peak / count


def main() -> int:
    q, k, v = np.random.default_rng(0).standard_normal((3, TOKENS, 128), np.float32)
    runs = {"loop": partial(plain_loop, q, k, v), "simulate": launch(emulator.simulate, TOKENS)}
    seconds = best_seconds(
        runs | {"profile": launch(emulator.profile, TOKENS), "long": launch(emulator.profile, 4 * TOKENS)}
    )
    (count, memory), (long_count, long_memory) = map(peak_bytes_per_instruction, (TOKENS, 4 * TOKENS))
    print(f"Causal forward, {TOKENS:,} tokens, one head, {count:,} instructions. Measured on this host:")
    print(", ".join(f"{name} {seconds[name] * 1e3:.0f} ms" for name in ("loop", "simulate", "profile")))
    growth = f"at {long_count / count:.0f} times the instructions"
    findings = [
        ("simulate / loop", seconds["simulate"] / seconds["loop"], 2.0),
        ("profile / loop", seconds["profile"] / seconds["loop"], 2 / 3),
        (f"time per instruction {growth}", seconds["long"] / long_count / (seconds["profile"] / count), 1.25),
        (f"memory per instruction {growth}", long_memory / memory, 1.25),
    ]
    for name, ratio, limit in findings:
        print(f"{'met   ' if ratio <= limit else 'MISSED'} {name}: {ratio:.2f} (at most {limit:.2f})")
    return any(ratio > limit for _, ratio, limit in findings)


if __name__ == "__main__":
    sys.exit(main())
