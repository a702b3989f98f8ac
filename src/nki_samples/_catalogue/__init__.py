"""For each kernel, how to make its inputs and which oracle judges it. The command, tests and benchmarks all read it."""

from .attention import FLASH_ATTN_BWD, FLASH_FWD
from .decode import FLASH_DECODE
from .entry import Case, Entry, Workload, WorkloadError
from .matmul_and_scan import MATMUL, SELECTIVE_SCAN
from .rope import ROPES
from .rows import ROW_KERNELS
from .tutorials import TUTORIALS

__all__ = ["CATALOGUE", "Case", "Entry", "Workload", "WorkloadError", "find_entry"]

CATALOGUE = {
    entry.name: entry
    for entry in (FLASH_FWD, FLASH_ATTN_BWD, FLASH_DECODE, *ROPES, *ROW_KERNELS, MATMUL, SELECTIVE_SCAN, *TUTORIALS)
}


def find_entry(name: str) -> Entry:
    if name not in CATALOGUE:
        raise WorkloadError(f"there is no kernel named {name!r}; the kernels are {', '.join(CATALOGUE)}")
    return CATALOGUE[name]
