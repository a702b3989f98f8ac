"""Operators, operand dtypes, roundings and undefined values."""

import math

import ml_dtypes
import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest

from nki_samples import emulator

from support.rules import BEFORE_TRN3, TRN1, Breaches, filled, fresh, hazards_of, loaded, psum, stored

breaches = Breaches()
error, hazard = breaches.error, breaches.hazard
COMMAND = nisa.reduce_cmd


@error("G6", "number as bias", broken=lambda: 1.0, legal=lambda: filled(8, 1), on=TRN1)
@error("N2", r"bias.*\(8, 1\)", broken=lambda: filled(8, 4), legal=lambda: filled(8, 1, dtype=nl.bfloat16))
def activation_bias(bias):
    nisa.activation(dst=fresh(8, 4), op=nl.exp, data=filled(8, 4), bias=bias())


@error("G6", "Scalar Engine", broken=nisa.engine.scalar, legal=nisa.engine.vector, on=TRN1)
@error("M5", "engine is gpsimd", broken=nisa.engine.gpsimd, legal=nisa.engine.vector)
@hazard("P23", "plain value 5", broken=5, legal=nisa.engine.vector)
def copy_engine(engine):
    nisa.tensor_copy(dst=psum(8, 4), src=filled(8, 4), engine=engine)


@error("G9", "square.*needs trn3", broken=nl.square, legal=nl.abs, on=BEFORE_TRN3)
@error("G9", "relu.*needs trn3", broken=nl.relu, legal=nl.abs, on=BEFORE_TRN3)
@error("G9", "abs_max.*needs trn3", broken=nl.abs_max, legal=nl.maximum, on=BEFORE_TRN3)
@error("N1", "nisa.reciprocal", broken=nl.divide, legal=nl.multiply)
@error("N1", "two tiles", broken=nl.power, legal=nl.multiply)
@error("N1", "math operator", broken=np.add, legal=nl.add)
@error("N4", "integer tiles", broken=nl.bitwise_and, legal=nl.logical_and)
def tensor_scalar_operator(op):
    nisa.tensor_scalar(dst=fresh(8, 4), data=filled(8, 4), op0=op, operand0=0)


@error("N1", "no engine divides", broken=nl.divide, legal=nl.power)
@error("N1", "no engine divides", broken=nl.mod, legal=nl.subtract)
def tensor_tensor_operator(op):
    nisa.tensor_tensor(dst=fresh(8, 4), data1=filled(8, 4), data2=filled(8, 4), op=op)


@error("N2", "operand0.*float32", broken=(1, nl.int32), legal=(1, nl.float32))
@error("N2", "operand0.*float32", broken=(1, nl.bfloat16), legal=(1, nl.float32))
@error("N2", r"operand0.*\(8, 1\)", broken=(4, nl.float32), legal=(1, nl.float32))
def tensor_scalar_column(case):
    nisa.tensor_scalar(fresh(8, 4), filled(8, 4), nl.add, filled(8, case[0], dtype=case[1]))


@error("N2", "scale.*float32", broken=nl.bfloat16, legal=nl.float32)
def activation_scale(dtype):
    nisa.activation(dst=fresh(8, 4), op=nl.exp, data=filled(8, 4), scale=filled(8, 1, dtype=dtype))


@error("N4", "two instructions", broken=(nl.bitwise_and, nl.add), legal=(nl.bitwise_and, nl.bitwise_or))
@error("N4", "op1 is nl.bitwise_or", broken=(nl.add, nl.bitwise_or), legal=(nl.add, nl.multiply))
@hazard("N4", "right shift", broken=(nl.bitwise_and, nl.right_shift), legal=(nl.right_shift, nl.bitwise_and))
def operator_pair(ops):
    words = filled(8, 4, dtype=nl.int32)
    nisa.tensor_scalar(dst=words, data=words, op0=ops[0], operand0=1, op1=ops[1], operand1=1)


@error("N4", "engine is gpsimd", broken=nisa.engine.gpsimd, legal=nisa.engine.vector)
def engine_of_a_bit_operator(engine):
    words = filled(8, 4, dtype=nl.int32)
    nisa.tensor_tensor(dst=words, data1=words, data2=words, op=nl.bitwise_xor, engine=engine)


@error("N4", "no bit operators", broken=nl.bitwise_or, legal=nl.add)
def bits_in_scalar_tensor_tensor(op):
    words = filled(8, 4, dtype=nl.int32)
    nisa.scalar_tensor_tensor(dst=words, data=words, op0=nl.add, operand0=1, op1=op, operand1=words)


def activate(case):
    result = fresh(8, 4)
    nisa.activation(dst=result, op=case[0], data=filled(8, 4, value=case[1]))
    return result


for op, outside, inside in [
    (nl.log, 0.0, 2.0**-64), (nl.log, 2.0**65, 2.0**64), (nl.sqrt, 0.0, 2.0**-116), (nl.rsqrt, 0.0, 2.0**-87),
    (nl.reciprocal, 0.0, -(2.0**-42)), (nl.reciprocal, -(2.0**43), 2.0**42), (nl.sin, 3.2, math.pi),
    (nl.arctan, -1.6, -1.5),
]:  # fmt: skip

    @hazard("N6", f"{op} .*valid range", broken=(op, outside), legal=(op, inside), needs_values=True)
    def activation_range(case):
        activate(case)


@hazard("N9", "produced a NaN", broken=math.inf, legal=3e38, needs_values=True)
def difference(value):
    data = filled(8, 4, value=value)
    nisa.tensor_tensor(dst=fresh(8, 4), data1=data, data2=data, op=nl.subtract)


@hazard("N9", "reads undefined values", broken=3, legal=4, needs_values=True)
def padding_that_is_discarded(written):
    tile, copy = fresh(8, 4), fresh(8, 4)
    nisa.memset(dst=tile[:, :written], value=1)
    nisa.tensor_copy(dst=copy, src=tile)
    return stored(copy[:, :3])


@hazard("N10", "continues a reduction", broken=COMMAND.reduce, legal=COMMAND.reset_reduce)
@hazard("N11", "old value", broken=COMMAND.idle, legal=COMMAND.reset_reduce)
def second_reduction(command):
    total = fresh(8, 1)
    for step in (COMMAND.reset_reduce, command):
        nisa.activation(fresh(8, 4), nl.copy, filled(8, 4), reduce_op=nl.add, reduce_res=total, reduce_cmd=step)
    return stored(total)


@error("N11", "must be nl.add", broken=nl.maximum, legal=nl.add)
def activation_reduction(op):
    nisa.activation_reduce(fresh(8, 4), nl.exp, filled(8, 4), reduce_op=op, reduce_res=fresh(8, 1))


@error("N12", "last free axes", broken=(1, nl.add), legal=(2, nl.add))
@error("N12", "tensor_partition_reduce", broken=(0, nl.add), legal=(2, nl.add))
@error("N12", "cannot reduce", broken=(2, nl.greater), legal=(2, nl.maximum))
@error("N12", "1 elements per partition", broken=((1, 2), nl.add), legal=((2,), nl.add))
@error("P23", "axis is None", broken=(None, nl.add), legal=(-1, nl.add))
def reduction(case):
    nisa.tensor_reduce(dst=fresh(4, 4), op=case[1], data=filled(4, 4, 4), axis=case[0])


@error("N12", "no reverse0", broken=True, legal=False)
def reversed_reduction(reverse):
    nisa.tensor_scalar_reduce(fresh(8, 4), filled(8, 4), nl.subtract, 1, nl.add, fresh(8, 1), reverse0=reverse)


@error("N13", "predicate.*uint8", broken=nl.int32, legal=nl.uint32)
@error("N13", "predicate.*uint8", broken=nl.float32, legal=nl.uint8)
def predicate_dtype(dtype):
    nisa.tensor_copy_predicated(dst=filled(8, 4), src=filled(8, 4), predicate=filled(8, 4, dtype=dtype))


@error("N14", "x has dtype float64", broken=np.ones((1, 1)), legal=np.ones((1, 1), np.float32))
@error("N14", "x has dtype int64", broken=np.ones((1, 1), np.int64), legal=np.ones((1, 1), np.int32))
def argument_dtype(x):
    loaded(x)


@error("P23", "must be an int", broken=1.5, legal=1)
@hazard("P23", "pass 0", broken=0.0, legal=0)
def memset_of_integers(value):
    filled(8, 4, value=value, dtype=nl.int32)


@hazard("N5", "8 bits", broken=256, legal=255)
def memset_of_bytes(value):
    filled(8, 4, value=value, dtype=nl.uint8)


@error("P20", "unexpected keyword argument 'mask'", broken={"mask": None}, legal={"name": "copy"})
def old_keywords(options):
    nisa.tensor_copy(dst=fresh(8, 4), src=filled(8, 4), **options)


@breaches.each()
def test_rule(breach, target):
    breach.check(target)


def converted(values, dtype):
    def kernel(x):
        result = fresh(*x.shape, dtype=dtype)
        nisa.tensor_copy(dst=result, src=loaded(x))
        return stored(result)

    return emulator.simulate(kernel, strict=True)(values[None])[0]


def test_conversions_to_integers_round_to_even_and_saturate():
    floats = np.array([0.5, 1.5, 2.5, -0.6, 1e9, -1e9], np.float32)
    assert converted(floats, nl.int8).tolist() == [0, 2, 2, -1, 127, -128]
    assert converted(np.array([-1, 2**24 + 1], np.int32), nl.uint32).tolist() == [0, 2**24]
    assert converted(np.array([2**24 + 1], np.int32), nl.int32).tolist() == [2**24 + 1]


def test_the_lowest_float32_becomes_an_infinity_in_bfloat16():
    assert converted(np.array([np.finfo(np.float32).min]), nl.bfloat16) == ml_dtypes.bfloat16(-np.inf)


@pytest.mark.parametrize(("buffer", "expected"), [(nl.sbuf, 2**24 + 3), (nl.psum, 2**24 + 2)])
def test_integers_add_exactly_only_on_gpsimd(buffer, expected):
    def kernel():
        total, large = fresh(1, 1, dtype=nl.int32), filled(1, 1, value=2**24 + 1, dtype=nl.int32, buffer=buffer)
        nisa.tensor_tensor(total, large, filled(1, 1, value=2, dtype=nl.int32), nl.add)
        return stored(total)

    assert emulator.simulate(kernel, strict=True)().item() == expected


@pytest.mark.parametrize(
    ("op", "data", "operand", "expected"), [(nl.right_shift, -1, 28, 15), (nl.add, 0, 2**24 + 1, 2**24)]
)
def test_shifts_are_logical_and_immediates_are_float32(op, data, operand, expected):
    def kernel():
        word = filled(1, 1, value=data, dtype=nl.int32)
        nisa.tensor_scalar(dst=word, data=word, op0=op, operand0=operand)
        return stored(word)

    assert emulator.simulate(kernel, strict=True)().item() == expected


JUNK_USES = {
    "copied": lambda dst, junk: nisa.tensor_copy(dst, junk),
    "times zero": lambda dst, junk: nisa.tensor_scalar(dst, junk, nl.multiply, 0.0),
    "clamped": lambda dst, junk: nisa.tensor_scalar(dst, junk, nl.maximum, 2.0, op1=nl.minimum, operand1=5.0),
    "compared": lambda dst, junk: nisa.tensor_scalar(dst, junk, nl.greater, 7.0),
    "equal to a number": lambda dst, junk: nisa.tensor_scalar(dst, junk, nl.equal, 7.0),
    "equal to a tile": lambda dst, junk: nisa.tensor_tensor(
        dst, filled(8, 4, value=7, dtype=dst.dtype), junk, nl.equal
    ),
    "minus other junk": lambda dst, junk: nisa.tensor_tensor(dst, junk, fresh(8, 4, dtype=dst.dtype), nl.subtract),
    "summed": lambda dst, junk: nisa.tensor_reduce(dst[:, :1], nl.add, junk, axis=1),
}


@pytest.mark.filterwarnings("ignore::nki_samples.emulator.KernelHazard")
@pytest.mark.parametrize("dtype", [nl.float32, nl.bfloat16, nl.int32, nl.uint8])
@pytest.mark.parametrize("use", JUNK_USES)
def test_junk_that_reaches_a_result_is_an_error(use, dtype):
    def kernel():
        junk, result = fresh(8, 4, dtype=dtype), filled(8, 4, dtype=dtype)
        nisa.memset(dst=junk[:, :3], value=1)
        JUNK_USES[use](result, junk)
        return stored(result)

    with pytest.raises(emulator.KernelError, match=r"undefined values reach result.* where nothing was written \[M7"):
        emulator.simulate(kernel)()


@pytest.mark.filterwarnings("ignore::nki_samples.emulator.KernelHazard")
@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda x: nisa.dma_copy(dst=x, src=fresh(8, 4)), "reach the argument x"),
        (lambda x: stored(activate((nl.log, 0.0))), "nl.log got an input outside its valid range"),
        (lambda x: loaded(x.ap([[4, 1], [1, 4]], scalar_offset=fresh(1, 1, dtype=nl.int32))), "index .* is undefined"),
    ],
)
def test_other_ways_for_junk_to_matter(kernel, cause):
    with pytest.raises(emulator.KernelError, match=cause):
        emulator.simulate(kernel)(np.ones((8, 4), np.float32))


def test_junk_that_a_select_discards_is_only_a_hazard():
    def kernel():
        tile = fresh(1, 4)
        nisa.memset(dst=tile[:, :3], value=1)
        nisa.affine_select(tile[:, :], [[-1, 4]], 0, tile, 9.0, nl.greater, offset=3)
        return stored(tile)

    result, hazards = hazards_of(emulator.simulate(kernel))
    assert result.tolist() == [[1, 1, 1, 9]]
    assert [hazard[-4:] for hazard in hazards] == ["[N9]"]
