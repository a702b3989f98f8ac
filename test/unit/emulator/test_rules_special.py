"""The instructions that only some chips have, and those with narrow operands."""

import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest

from nki_samples import emulator

from support.rules import BEFORE_TRN3, FROM_TRN2, TRN1, Breaches, filled, fresh, hbm, stored

breaches = Breaches()
error, hazard = breaches.error, breaches.hazard
LOWEST = float(np.finfo(np.float32).min)


def words(*shape, value=1):
    return filled(*shape, value=value, dtype=nl.uint32)


def select_range(fill=LOWEST, **options):
    bounds = {"comp_op0": nl.greater_equal, "comp_op1": nl.less, "bound0": filled(8, 1), "bound1": filled(8, 1)}
    nisa.range_select(dst=fresh(8, 4), on_true_tile=filled(8, 4), on_false_value=fill, **bounds, **options)


def nonzero():
    nisa.nonzero_with_count(dst=fresh(16, 9, dtype=nl.int32), src=filled(16, 8))


def exponential():
    nisa.exponential(dst=fresh(8, 4), src=filled(8, 4))


def activate2():
    nisa.activate2(fresh(8, 4), op=nl.exp, data=filled(8, 4), imm0=2.0, imm1=1.0, op0=nl.multiply, op1=nl.add)


def rand2():
    nisa.rand2(dst=fresh(8, 4), min=0.0, max=1.0)


def gather_columns():
    nisa.tensor_copy(fresh(32, 16), filled(32, 4).indirect(filled(32, 1, dtype=nl.uint16), 16))


def nothing():
    pass


@error("G8", "range_select needs trn2", broken=select_range, legal=nothing, on=TRN1)
@error("G8", "nonzero_with_count needs trn2", broken=nonzero, legal=nothing, on=TRN1)
@error("G9", "exponential needs trn3", broken=exponential, legal=nothing, on=BEFORE_TRN3)
@error("G9", "activate2 needs trn3", broken=activate2, legal=nothing, on=BEFORE_TRN3)
@error("G9", "rand2 needs trn3", broken=rand2, legal=nothing, on=BEFORE_TRN3)
@error("G9", "indirect.* needs trn3", broken=gather_columns, legal=nothing, on=BEFORE_TRN3)
def newer_instruction(issue):
    issue()


@error("G10", "needs trn2", broken=nisa.engine.gpsimd, legal=nisa.engine.vector, on=TRN1)
def rng_engine(engine):
    nisa.rng(dst=fresh(8, 4, dtype=nl.uint32), engine=engine)


@error("G11", "needs trn2", broken=(nisa.engine.gpsimd, 6), legal=None, on=TRN1)
@error("G11", "needs trn3", broken=(nisa.engine.vector, 24), legal=None, on=BEFORE_TRN3)
def generator_state(case):
    if case:
        nisa.rand_set_state(src_seeds=words(128, case[1]), engine=case[0])


@error("M6", "both in PSUM", broken=nl.psum, legal=nl.sbuf)
def scan_in_psum(buffer):
    nisa.tensor_tensor_scan(fresh(8, 4), filled(8, 4, buffer=nl.psum), filled(8, 4, buffer=buffer), 0, nl.add, nl.add)


@error("M6", "both in PSUM", broken=nl.psum, legal=nl.sbuf)
def predicated_copy_in_psum(buffer):
    nisa.tensor_copy_predicated(
        filled(8, 4), filled(8, 4, buffer=buffer), filled(8, 4, dtype=nl.uint32, buffer=nl.psum)
    )


@error("M6", "both in PSUM", broken=(nl.psum, nl.uint8), legal=(nl.sbuf, nl.uint8))
@error("N13", "predicate", broken=(nl.sbuf, nl.uint32), legal=(nl.sbuf, nl.int16))
def select_reduce(case):
    predicate = filled(8, 4, dtype=case[1], buffer=nl.psum)
    nisa.select_reduce(dst=fresh(8, 4), predicate=predicate, on_true=filled(8, 4, buffer=case[0]), on_false=0.0)


@error("M5", "GpSimd", broken=(nl.psum, nl.uint32), legal=(nl.sbuf, nl.uint32))
@error("N13", "indices.*uint32", broken=(nl.sbuf, nl.int32), legal=(nl.sbuf, nl.uint32))
def gather_in_each_partition(case):
    nisa.nc_n_gather(dst=fresh(8, 2), data=filled(8, 4, buffer=case[0]), indices=filled(8, 2, dtype=case[1]))


@error("N13", "index.*uint16", broken=nl.uint32, legal=nl.uint16)
def gather_in_groups(dtype):
    nisa.local_gather(dst=fresh(16, 16), src_buffer=filled(16, 4), index=filled(16, 1, dtype=dtype))


@error("M7", "no engine can fill", broken=nl.shared_hbm, legal=nl.sbuf)
def zeros(buffer):
    nl.zeros((8, 4), dtype=nl.float32, buffer=buffer)


@error("M10", "must be nl.add", broken=nl.maximum, legal=nl.add)
def dma_compute_operator(op):
    nisa.dma_compute(dst=fresh(8, 4), srcs=[filled(8, 4), filled(8, 4)], reduce_op=op)


@error("M10", "names a row twice", broken=0, legal=1, needs_values=True)
def scattered_sum(step):
    index = fresh(4, 1, dtype=nl.uint32)
    nisa.iota(dst=index, pattern=[[0, 1]], channel_multiplier=step)
    rows = stored(filled(4, 8)).ap([[8, 4], [1, 8]], vector_offset=index)
    nisa.dma_compute(dst=rows, srcs=[rows, filled(4, 8)], reduce_op=nl.add)


@error("N8", "fills only with", broken=-1e9, legal=LOWEST, among=FROM_TRN2)
def range_select_fill(fill):
    select_range(fill)


@error("N12", "at most 512", broken=513, legal=512)
def bn_stats_size(size):
    nisa.bn_stats(dst=fresh(8, 6), data=filled(8, size))


@error("N12", "8 to 16,384", broken=7, legal=8)
@error("N12", "8 to 16,384", broken=16385, legal=16384)
def max8_size(size):
    nisa.max8(dst=fresh(1, 8), src=filled(1, size))


@hazard("N14", "experimental", broken=lambda tile: nl.add(tile, tile), legal=lambda tile: nl.store(hbm(8, 4), tile))
def language_wrapper(use):
    use(filled(8, 4))


@breaches.each()
def test_rule(breach, target):
    breach.check(target)


@pytest.mark.filterwarnings("ignore::nki_samples.emulator.KernelHazard")
def test_an_idle_instruction_destroys_the_vector_accumulator():
    def kernel(interrupted):
        total, commands = fresh(8, 1), nisa.reduce_cmd
        for command in (commands.reset_reduce, commands.reduce):
            nisa.tensor_scalar_reduce(fresh(8, 4), filled(8, 4), nl.add, 0, nl.add, total, reduce_cmd=command)
            if interrupted:
                select_range(reduce_cmd=commands.idle)
        return stored(total)

    assert (emulator.simulate(kernel)(False) == 8).all()
    with pytest.raises(emulator.KernelError, match="idle range_select may destroy the accumulator"):
        emulator.simulate(kernel)(True)
