"""The timing model: when does each instruction run?

Instructions are taken in program order. Each goes into the first gap on its engine after its operands are ready,
which stands for the compiler's reordering. A new tile takes the memory that has been free longest and waits for
that memory's last user, so reordering reaches only as far as SBUF and the PSUM banks allow.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Generator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any, NamedTuple

from .._calibration import Calibration
from .._hardware import (
    DMA,
    DMA_ENGINES,
    ENGINES,
    GPSIMD,
    PARTITIONS,
    PSUM_BANK_BYTES,
    PSUM_BYTES,
    SCALAR,
    TENSOR,
    VECTOR,
    Chip,
)  # fmt: skip
from .._layout import PSUM, SBUF, Layout
from .._op import Op, Transfer
from .._storage import Storage
from .._trace import Trace

_SHORTEST_GAP_NS = 20.0
_GAPS_SEARCHED = 64
_ACCESSES_REMEMBERED = 64
_PAGE_BYTES = PSUM_BANK_BYTES


class Timeline:
    """The idle stretches of one resource."""

    __slots__ = ("gap_ends", "gap_starts", "idle_from")

    def __init__(self) -> None:
        self.gap_starts: list[float] = []
        self.gap_ends: list[float] = []
        self.idle_from = 0.0

    def earliest(self, ready: float, duration: float) -> float:
        if ready >= self.idle_from:
            return ready
        starts, ends = self.gap_starts, self.gap_ends
        for at in range(max(bisect_right(ends, ready + duration - 1e-6), len(ends) - _GAPS_SEARCHED), len(ends)):
            start = starts[at] if starts[at] > ready else ready
            if start + duration <= ends[at] + 1e-6:
                return start
        return self.idle_from

    def occupy(self, start: float, end: float) -> None:
        starts, ends = self.gap_starts, self.gap_ends
        if start >= self.idle_from:
            if start - self.idle_from >= _SHORTEST_GAP_NS:
                starts.append(self.idle_from)
                ends.append(start)
            self.idle_from = end
            return
        at = bisect_right(starts, start) - 1
        left = [gap for gap in ((starts[at], start), (end, ends[at])) if gap[1] - gap[0] >= _SHORTEST_GAP_NS]
        starts[at : at + 1], ends[at : at + 1] = [gap[0] for gap in left], [gap[1] for gap in left]


class Pool:
    """Free bytes of an on-chip memory, by the time at which they became free."""

    def __init__(self, size: int, unit: int) -> None:
        self._free, self._unit = [(0.0, size)], unit

    def _size(self, tile: Storage) -> int:
        return -(-tile.extent.row_bytes // self._unit) * self._unit

    def take(self, tile: Storage) -> tuple[float, int]:
        """When the tile's memory is free, and how much it got: less than its size only if the kernel would spill."""
        time, wanted, taken = 0.0, self._size(tile), 0
        while taken < wanted and self._free:
            time, size = heappop(self._free)
            taken += size
        if taken > wanted:
            heappush(self._free, (time, taken - wanted))
        return time, min(taken, wanted)

    def give(self, time: float, size: int) -> None:
        heappush(self._free, (time, size))


class History:
    """When each recently used part of a tile, or of a page of placed tiles, is done with."""

    __slots__ = ("floor", "held", "reads", "writes")

    def __init__(self, floor: float = 0.0, held: int = 0) -> None:
        self.floor, self.held = floor, held
        self.reads: dict[Footprint, float] = {}
        self.writes: dict[Footprint, float] = {}

    def forget_oldest(self, accesses: dict[Footprint, float]) -> None:
        self.floor = max(self.floor, accesses.pop(next(iter(accesses))))


class Footprint:
    """What an access conflicts on: bytes, or in PSUM whole banks."""

    __slots__ = ("end", "end_partition", "first_partition", "low", "mask", "pages")

    def __init__(self, layout: Layout) -> None:
        self.low, self.end = layout.low_byte, layout.end_byte
        self.first_partition, self.end_partition = layout.first_partition, layout.end_partition
        self.mask = (
            layout.byte_mask
            if layout.buffer is SBUF and layout.free_size * layout.itemsize < self.end - self.low
            else 0
        )
        if layout.buffer is PSUM:
            self.low, self.end = self.low // _PAGE_BYTES * _PAGE_BYTES, -(-self.end // _PAGE_BYTES) * _PAGE_BYTES
        placed = layout.extent.address is not None
        pages = range(self.low // _PAGE_BYTES, -(-self.end // _PAGE_BYTES)) if placed else ()
        self.pages = [(layout.buffer, page) for page in pages]

    def latest(self, accesses: dict[Footprint, float], time: float) -> float:
        """`time`, or the end of a later access that overlaps this one."""
        for other, end in accesses.items():
            if (
                end > time
                and other.low < self.end
                and self.low < other.end
                and other.first_partition < self.end_partition
                and self.first_partition < other.end_partition
                and not (self.mask and other.mask and not self.mask & other.mask)
            ):
                time = end
        return time


class Plan(NamedTuple):
    """An Op as the scheduler needs it."""

    accesses: list[tuple[int, Footprint, bool, bool]]
    """(slot, footprint, waits for readers too, counts as a write)."""
    options: list[tuple[str, float, float, float, list[Timeline]]]
    """(engine, delay before the start, duration, delay before the result can be used, resources held)."""


@dataclass
class Schedule:
    """The modelled run of one core, in ns from the end of its start-up."""

    slots: list[tuple[str, float, float]] = field(default_factory=list)
    """(engine, start, end) of each step of the trace."""
    end: float = 0.0
    hbm_bytes: int = 0


def transfer_ns(transfer: Transfer, chip: Chip, calibration: Calibration) -> float:
    engines = -(-transfer.partitions * DMA_ENGINES // PARTITIONS)
    return max(transfer.bytes / (engines * chip.dma_bytes_per_ns * transfer.peak_share), calibration.dma_transfer_ns)


class CoreScheduler:
    def __init__(self, trace: Trace, chip: Chip, calibration: Calibration) -> None:
        self.trace, self.chip, self.calibration = trace, chip, calibration
        self.schedule = Schedule()
        self._engines = {name: Timeline() for name in ENGINES}
        self._ports = {SBUF: Timeline(), PSUM: Timeline()}
        self._pools = {SBUF: Pool(chip.usable_sbuf_bytes, 32), PSUM: Pool(PSUM_BYTES, PSUM_BANK_BYTES)}
        self._histories: dict[Any, History] = defaultdict(History)
        self._footprints: dict[Layout, Footprint] = {}

    def _plan(self, op: Op) -> Plan:
        accesses = []
        state = [operand for _, operand in op.engine_state]
        for operands, writes in ((op.inputs, False), (op.writes, True)):
            for operand in operands:
                if operand.layout not in self._footprints:
                    self._footprints[operand.layout] = Footprint(operand.layout)
                # A PSUM bank serves one engine at a time. A write to an accumulator needs no order of its own.
                exclusive = writes or operand.buffer is PSUM
                accesses.append(
                    (operand.slot, self._footprints[operand.layout], exclusive and operand not in state, exclusive)
                )
        if op.transfer is not None:
            duration = transfer_ns(op.transfer, self.chip, self.calibration)
            return Plan(accesses, [(DMA, self.calibration.dma_start_ns, duration, 0.0, [self._engines[DMA]])])
        options = []
        for engine, cycles in op.cycles.items():
            overhead = self.calibration.instruction_cycles if engine in (VECTOR, SCALAR) else 0
            drain = 0 if engine == TENSOR else self.calibration.dependent_cycles
            ghz = self.chip.ghz[engine]
            options.append((engine, 0.0, (cycles + overhead) / ghz, drain / ghz, self._resources(op, engine)))
        return Plan(accesses, options)

    def _resources(self, op: Op, engine: str) -> list[Timeline]:
        """On trn1, Vector shares its PSUM port with Scalar and its SBUF port with GpSimd."""
        resources = [self._engines[engine]]
        if self.chip.generation == 2:
            if engine in (VECTOR, SCALAR) and (op.psum_reads or op.psum_writes):
                resources.append(self._ports[PSUM])
            if engine in (VECTOR, GPSIMD):
                resources.append(self._ports[SBUF])
        return resources

    def run(self) -> Generator[tuple[Op, float], float, None]:
        """Schedule the trace. At a meeting, yield when this core is ready and take when the other is."""
        trace, slots, histories = self.trace, self.schedule.slots, self._histories
        plans: dict[Op, Plan] = {}
        fences = set(trace.branches)
        in_order = {position for block in trace.in_order for position in block[1:]}
        fence = finish = 0.0
        for position, (op, storages, _) in enumerate(trace.steps):
            plan = plans.get(op)
            if plan is None:
                plan = plans[op] = self._plan(op)
            ready, touched = fence, []
            for slot, footprint, waits_for_readers, writes in plan.accesses:
                storage = storages[slot]
                if not storage.written:
                    continue
                if storage.first_use == position and storage not in histories:
                    self._allocate(storage)
                for key in footprint.pages or (storage,):
                    history = histories[key]
                    if history.floor > ready:
                        ready = history.floor
                    if history.writes and (waits_for_readers or not writes):
                        ready = footprint.latest(history.writes, ready)
                    if waits_for_readers and history.reads:
                        ready = footprint.latest(history.reads, ready)
                    touched.append((history, history.writes if writes else history.reads, footprint))
            if position in trace.after:
                ready = max(ready, *(slots[producer][2] for producer in trace.after[position]))
            if position in in_order:
                ready = max(ready, slots[-1][1])
            if position in fences:
                ready = finish
            if op.rendezvous is not None:
                ready = yield from self._meet(op, storages, ready)

            engine, start, end, done = _place(plan, ready)
            slots.append((engine, start, end))
            if done > finish:
                finish = done
            if position in fences:
                fence = done
            if op.transfer is not None:
                self.schedule.hbm_bytes += op.transfer.hbm_bytes
            for history, accesses, footprint in touched:
                if accesses.get(footprint, 0.0) < done:
                    accesses[footprint] = done
                    if len(accesses) > _ACCESSES_REMEMBERED:
                        history.forget_oldest(accesses)
            for storage in storages:
                if storage.last_use == position and storage.extent.buffer in self._pools:
                    self._release(storage)
        self.schedule.end = finish

    def _allocate(self, storage: Storage) -> None:
        pool = self._pools.get(storage.extent.buffer)
        if pool is not None and storage.extent.address is None and not storage.is_engine_state:
            self._histories[storage] = History(*pool.take(storage))

    def _release(self, storage: Storage) -> None:
        history = self._histories.pop(storage, None)
        if history is not None and history.held:
            time = max(history.floor, *history.writes.values(), *history.reads.values())
            self._pools[storage.extent.buffer].give(time, history.held)

    def _meet(self, op: Op, storages: list[Storage], ready: float) -> Generator[tuple[Op, float], float, float]:
        assert op.rendezvous is not None
        if op.rendezvous.guards is None:
            return max(ready, (yield op, ready))
        history = self._histories[storages[op.rendezvous.guards.slot]]
        ready = max(ready, history.floor, *history.writes.values(), *history.reads.values())
        history.floor = max(ready, (yield op, ready))
        return history.floor


def _place(plan: Plan, ready: float) -> tuple[str, float, float, float]:
    """Book the engine that finishes first: (engine, start, end, when the result can be used)."""
    best = None
    for option in plan.options:
        _, delay, duration, _, resources = option
        start = resources[0].earliest(ready + delay, duration)
        while len(resources) > 1 and (later := max(each.earliest(start, duration) for each in resources)) > start:
            start = later
        if best is None or start + duration < best[1]:
            best = (start, start + duration, option)
    assert best is not None
    start, end, (engine, _, _, drain, resources) = best
    for resource in resources:
        resource.occupy(start, end)
    return engine, start, end, end + drain


def schedule_cores(traces: list[Trace], chip: Chip, calibration: Calibration) -> list[Schedule]:
    """Advance the cores in turns, each until it needs a time that the other has not reached."""
    schedulers = [CoreScheduler(trace, chip, calibration) for trace in traces]
    runs = {rank: scheduler.run() for rank, scheduler in enumerate(schedulers)}
    arrivals: dict[Any, deque[float]] = defaultdict(deque)
    awaited: dict[int, deque[float]] = {}
    while runs:
        for rank, run in list(runs.items()):
            if rank in awaited and not awaited[rank]:
                continue
            try:
                op, ready = run.send(awaited[rank].popleft()) if rank in awaited else next(run)
            except StopIteration:
                del runs[rank]
                continue
            assert op.rendezvous is not None
            outbox, inbox = op.rendezvous.boxes(rank)
            arrivals[outbox].append(ready)
            awaited[rank] = arrivals[inbox]
    return [scheduler.schedule for scheduler in schedulers]
