"""The usual instruction at the least cost to the host: its tiles lie at fixed places, and all it reads is defined.

Such an instruction often takes NumPy less time than it takes Python to reach the operands. So whatever follows from
the layouts is worked out once for each Op.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ._dtypes import STORED_AS
from ._layout import Layout
from ._op import Form, Op, Read
from ._rounding import conversion, fitted, store
from ._storage import Memory
from ._tensor import NkiTensor

if TYPE_CHECKING:
    from ._executor import Executor

_SMALL_MATMUL = 100**3
"""Up to so many multiplications, OpenBLAS sums in an order that depends on how the operands lie in memory."""


class Port:
    """A layout as a NumPy view of a memory, in as few dimensions as it can have."""

    __slots__ = ("by_column", "by_row", "dtype", "flat", "layout", "shape")

    def __init__(self, layout: Layout, memory: Memory) -> None:
        self.layout, self.dtype, itemsize = layout, STORED_AS[layout.dtype], layout.itemsize
        shape, row_strides, column_strides = [layout.partitions], [memory.row_bytes], [itemsize]
        for stride, count in layout.free_axes or [(1, 1)]:
            shape.append(count)
            row_strides.append(stride * itemsize)
            column_strides.append(stride * itemsize * memory.rows)
        self.shape = tuple(shape)
        self.by_row = layout.first_partition * memory.row_bytes + layout.start_byte, tuple(row_strides)
        self.by_column = layout.start_byte * memory.rows + layout.first_partition * itemsize, tuple(column_strides)
        self.flat = (layout.partitions, layout.free_size) if len(shape) > 2 else None
        """The shape that `compute` works in, if it is another."""

    def view(self, memory: Memory, any_order: bool) -> np.ndarray:
        """`any_order` says that no result depends on how the elements lie in the host's memory."""
        columns = memory.columns
        if columns is not None and any_order and columns.itemsize == self.layout.itemsize:
            offset, strides = self.by_column
            return np.ndarray(self.shape, self.dtype, columns, offset, strides)
        offset, strides = self.by_row
        return np.ndarray(self.shape, self.dtype, memory.data, offset, strides)

    def write(self, memory: Memory, result: Any) -> None:
        if type(result) is not np.ndarray or result.shape != self.shape:
            result = fitted(result, self.layout, self.shape)
        if memory.is_blank and 0 < result.strides[0] < result.strides[-1]:
            memory.keep_by_column(self.layout)
        store(self.view(memory, True), result, self.layout.dtype)


class Direct:
    """An Op that `is_local`, ready to run."""

    __slots__ = ("_constants", "_dst", "_dst_slot", "_in_place", "_later_writes", "_op", "_reads")

    def __init__(self, op: Op, tensors: list[NkiTensor], ports: dict[Layout, Port]) -> None:
        for operand in (*op.inputs, *op.writes):
            if operand.layout not in ports:
                ports[operand.layout] = Port(operand.layout, tensors[operand.slot]._memory)
        dst = op.writes[0]
        is_large = op.is_matmul and op.inputs[0].partitions * dst.size > _SMALL_MATMUL
        self._op, self._constants, self._reads = op, list(op.reads), []
        for position, read in enumerate(op.reads):
            if type(read) is Read:
                operand, form = read
                any_order = form is Form.STORED or (form is Form.WEIGHTS and is_large)
                convert = conversion(operand.dtype, form)
                keeps_copy = convert is not None and form is Form.WEIGHTS and operand.layout.extent.address is None
                self._reads.append((position, operand.slot, ports[operand.layout], any_order, convert, keeps_copy))
        self._dst_slot, self._dst = dst.slot, ports[dst.layout]
        self._later_writes = [(operand.slot, ports[operand.layout]) for operand in op.writes[1:]]
        is_matrix = self._dst.flat is None and dst.layout.inner_stride != 0
        self._in_place = op.fills_destination and dst.dtype == "float32" and is_matrix

    def run(self, executor: Executor, tensors: list[NkiTensor], adds: bool) -> bool:
        """With `adds`, a matmul continues a sum. If the instruction meets junk, change nothing and return False."""
        dst, written, in_place = self._dst, tensors[self._dst_slot]._memory, self._in_place
        values = self._constants.copy()
        for position, slot, port, any_order, convert, keeps_copy in self._reads:
            memory = tensors[slot]._memory
            value = memory.widened.get(port.layout) if keeps_copy else None
            if value is None:
                if memory.undefined(port.layout) is not None:
                    return False
                value = port.view(memory, any_order)
                if convert:
                    value = convert(value)
                if port.flat:
                    value = value.reshape(port.flat)
                if keeps_copy:
                    memory.note_widened(port.layout, value)
            if memory is written:
                in_place = False
            values[position] = value
        if adds and (not in_place or written.undefined(dst.layout) is not None):
            return False

        xp = executor.xp
        target: Any = dst.view(written, False) if in_place else None
        xp.destination = None if adds else target
        results = executor.compute(self._op, values)
        xp.destination = None
        if xp.garbage_seen:
            return False
        if executor.saw_invalid:
            executor.report_nan(self._op, results)
        if adds:
            target += results[0]
        elif not in_place:
            dst.write(written, results[0])
        written.mark_written(dst.layout)
        if self._later_writes:
            for (slot, port), result in zip(self._later_writes, results[1:], strict=True):
                port.write(tensors[slot]._memory, result)
                tensors[slot]._memory.mark_written(port.layout)
        return True
