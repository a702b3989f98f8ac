"""`nki.isa`. Each instruction states its rules, its arithmetic and its cost together."""

from ..._context import current_core
from ..._op import NkiInstruction
from ..._tensor import VirtualRegister
from . import constants
from .activations import activation, activation_reduce
from .affine import affine_select, iota
from .constants import dge_mode, dma_engine, engine, matmul_perf_mode, nc_version, oob_mode, reduce_cmd
from .copies import memset, tensor_copy, tensor_copy_predicated
from .cores import core_barrier, sendrecv
from .dma import dma_copy, dma_transpose
from .elementwise import reciprocal, scalar_tensor_tensor, tensor_scalar, tensor_scalar_reduce, tensor_tensor
from .matmul import nc_matmul, nc_transpose
from .mx import nc_matmul_mx, quantize_mx
from .partitions import nc_stream_shuffle, tensor_partition_reduce
from .reductions import tensor_reduce
from .selects import range_select, select_reduce

__all__ = [
    "NkiInstruction",
    "VirtualRegister",
    "activation",
    "activation_reduce",
    "affine_select",
    "constants",
    "core_barrier",
    "dge_mode",
    "dma_copy",
    "dma_engine",
    "dma_transpose",
    "engine",
    "get_nc_sub_version",
    "get_nc_version",
    "gpsimd_engine",
    "iota",
    "matmul_perf_mode",
    "memset",
    "nc_matmul",
    "nc_matmul_mx",
    "nc_stream_shuffle",
    "nc_transpose",
    "nc_version",
    "oob_mode",
    "quantize_mx",
    "range_select",
    "reciprocal",
    "reduce_cmd",
    "scalar_engine",
    "scalar_tensor_tensor",
    "select_reduce",
    "sendrecv",
    "tensor_copy",
    "tensor_copy_predicated",
    "tensor_engine",
    "tensor_partition_reduce",
    "tensor_reduce",
    "tensor_scalar",
    "tensor_scalar_reduce",
    "tensor_tensor",
    "unknown_engine",
    "vector_engine",
]  # fmt: skip

tensor_engine, vector_engine, scalar_engine = engine.tensor, engine.vector, engine.scalar
gpsimd_engine, unknown_engine = engine.gpsimd, engine.unknown


def get_nc_version() -> nc_version:
    return nc_version(current_core().chip.generation)


def get_nc_sub_version() -> int:
    return 0
