from enum import Enum

from ._device import lazy_names

# In alphabetical order, so that the values are not the emulator's.
engine = Enum("engine", "dma gpsimd scalar sync tensor unknown vector")
reduce_cmd = Enum("reduce_cmd", "idle load_reduce reduce reset reset_reduce")
dge_mode = Enum("dge_mode", "hwdge none swdge unknown")
dma_engine = Enum("dma_engine", "dma gpsimd_dma")
oob_mode = Enum("oob_mode", "error skip")
matmul_perf_mode = Enum("matmul_perf_mode", "double_row none")
nc_version = Enum("nc_version", "gen2 gen3 gen4")

gpsimd_engine, scalar_engine, tensor_engine, vector_engine = engine.gpsimd, engine.scalar, engine.tensor, engine.vector

__getattr__ = lazy_names(globals())
