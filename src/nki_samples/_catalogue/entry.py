"""What the catalogue holds for a kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ..oracles import Verdict


class WorkloadError(ValueError):
    """The request makes no sense, as opposed to a kernel that fails on it."""


def _option(default: Any, help: str, group: str, least: int | None = None, choices: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"help": help, "group": group, "least": least, "choices": choices})


FLOAT_TYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Workload:
    """What to run a kernel on. Each field is also an option of the command, and a kernel reads those it needs."""

    dtype: str | None = _option(None, "By default bfloat16, or that of the .npz file.", "Inputs", choices=FLOAT_TYPES)
    seed: int = _option(0, "Of the random inputs and of dropout.", "Inputs", least=0)
    npz: Path | None = _option(None, "Your own q, k, v and optionally dy; they set the shape.", "Inputs")  # noqa: RUF009
    layout: str = _option(
        "kernel", "Of that file: as flash_fwd takes and returns them, or all (B, H, S, D).", "Inputs",
        choices=("kernel", "bhsd"),
    )  # fmt: skip

    batch: int = _option(1, "Sequences.", "Attention", least=1)
    heads: int = _option(1, "Query heads.", "Attention", least=1)
    kv_heads: int | None = _option(None, "Key and value heads; by default --heads.", "Attention", least=1)
    seq: int = _option(2048, "Queries in a sequence.", "Attention", least=1)
    kv_seq: int | None = _option(None, "Keys in a sequence; by default --seq.", "Attention", least=1)
    head_size: int = _option(128, "Features of a query or key.", "Attention", least=1)
    value_size: int | None = _option(None, "Features of a value; by default --head-size.", "Attention", least=1)
    causal: bool = _option(True, "Hide the keys after each query.", "Attention")
    sliding_window: int | None = _option(None, "See only the last so many keys.", "Attention", least=1)
    q_offset: int = _option(0, "The position of the first query among the keys.", "Attention")
    scale: float | None = _option(None, "Of the scores; by default 1 / sqrt(head size).", "Attention")
    softcap: float | None = _option(None, "Squash the scores into this range.", "Attention")
    dropout: float = _option(0.0, "The share of weights to drop.", "Attention")
    mixed_precision: bool = _option(True, "Round float32 operands of the forward pass to bfloat16.", "Attention")

    new_tokens: int = _option(1, "Queries in a sequence, whose cache has --kv-seq or --seq slots.", "Decode", least=1)
    page_size: int | None = _option(None, "Slots in a page; by default the cache is contiguous.", "Decode", least=1)
    num_splits: int | None = _option(None, "Of the cache; by default as few as fit.", "Decode", least=1)
    finite_cache: bool = _option(False, "Promise that unused slots hold no NaN.", "Decode")

    rows: int | None = _option(None, "Of a matrix; by default --batch times --seq.", "Rows", least=1)
    width: int = _option(4096, "Elements in a row.", "Rows", least=1)
    tile_width: int | None = _option(None, "The most columns that one instruction takes.", "Rows", least=1)
    casting_mode: str = _option("llama", "Where RMSNorm rounds.", "Rows", choices=("llama", "gemma", "none"))
    offset: float = _option(0.0, "Added to RMSNorm's weight.", "Rows")
    reduction: str = _option("batchmean", "Of KL divergence.", "Rows", choices=("none", "sum", "batchmean", "mean"))
    log_target: bool = _option(False, "KL divergence's target holds logarithms.", "Rows")
    label_smoothing: float = _option(0.0, "Of cross entropy.", "Rows")

    depth: int = _option(1024, "K of a matmul, whose M is --rows and whose N is --width.", "Matmul", least=1)
    a_transposed: bool = _option(False, "Pass a as (K, M).", "Matmul")
    b_transposed: bool = _option(False, "Pass b as (N, K).", "Matmul")
    float8: str | None = _option(
        None, "The type of a and b; --dtype is then the result's.", "Matmul", choices=("e4m3", "e4m3fn", "e5m2")
    )

    channels: int = _option(128, "Of a scan over --seq steps, or of an image.", "Scan and pooling", least=1)
    state_size: int = _option(16, "Numbers in a channel's state.", "Scan and pooling", least=1)
    image_size: int = _option(64, "The height and width of an image.", "Scan and pooling", least=1)
    pool_size: int = _option(4, "The height and width of a window.", "Scan and pooling", least=1)

    seq_tile_size: int | None = _option(None, "The most keys on chip at once.", "FlashConfig", least=1)
    attn_core_tile_size: int | None = _option(None, "The most query tiles on chip at once.", "FlashConfig", least=1)
    use_dma_transpose: bool = _option(False, "Give transposes to the DMA engines.", "FlashConfig")
    should_transpose_v: bool = _option(False, "Pass v with its features first.", "FlashConfig")
    lse_dtype: str | None = _option(None, "Of the forward pass's stored lse.", "FlashConfig", choices=FLOAT_TYPES)


def _watched(workload: Workload, read: set[str]) -> Workload:
    """A copy that adds to `read` the name of each field that is read."""
    values = {each.name: getattr(workload, each.name) for each in fields(Workload)}

    class Watched(Workload):
        def __getattribute__(self, name: str) -> Any:
            if name in values:
                read.add(name)
            return super().__getattribute__(name)

    return Watched(**values)


@dataclass(frozen=True)
class Case:
    """One call of a kernel, and how to judge what it returns."""

    description: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    judge: Callable[[Any], list[Verdict]]
    """Takes the kernel's results. The oracle runs at the first call only."""
    flops: int
    """Useful matmul work, which leaves out hidden elements."""
    matmul_dtype: str
    fields_read: frozenset[str] = frozenset()
    """Of the workload, while `Entry.case` made this case. The others have no effect on it."""


@dataclass(frozen=True)
class Entry:
    kernel: Any
    summary: str
    make_case: Callable[[Workload, bool], Case]

    @property
    def name(self) -> str:
        return self.kernel.func.__name__

    def case(self, workload: Workload, shapes_only: bool = False) -> Case:
        """With `shapes_only`, the arguments are Specs: enough for a profile, at any size."""
        read: set[str] = set()
        case = self.make_case(_watched(workload, read), shapes_only)
        return replace(case, fields_read=frozenset(read))
