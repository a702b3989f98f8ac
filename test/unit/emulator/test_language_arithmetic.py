"""The experimental functions of nki.language, against NumPy in float64."""

import nki.language as nl
import numpy as np
import pytest

from nki_samples import emulator

from support.instructions import BF16, assert_close, assert_same, column, floats, integers, on_tiles, refused

pytestmark = pytest.mark.filterwarnings("error::nki_samples.emulator.KernelHazard", "ignore:.*N14")

X, Y, COLUMN, CUBE = floats(4, 6), floats(4, 6, seed=1), floats(4, 1), floats(4, 3, 5)
WIDE_X, WIDE_CUBE = X.astype(float), CUBE.astype(float)


def lenient(body, *arrays, **options):
    return on_tiles(body, *arrays, strict=False, **options)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda x, y, c: nl.add(x, y), WIDE_X + Y),
        (lambda x, y, c: nl.subtract(2.0, x), 2 - WIDE_X),
        (lambda x, y, c: nl.subtract(c, x), COLUMN - WIDE_X),
        (lambda x, y, c: nl.multiply(x=x, y=c), WIDE_X * COLUMN),
        (lambda x, y, c: nl.maximum(x, 0), X.clip(0)),
        (lambda x, y, c: nl.power(nl.abs(x), y), abs(WIDE_X) ** Y),
        (lambda x, y, c: nl.less(x, y, nl.uint8), X < Y),
        (lambda x, y, c: nl.logical_not(nl.less(x, y)), X >= Y),
        (lambda x, y, c: nl.negative(x), -X),
        (lambda x, y, c: nl.exp(x), np.exp(WIDE_X)),
        (lambda x, y, c: nl.reciprocal(nl.multiply(x, 2.0**60)), 2.0**-60 / WIDE_X),
        (lambda x, y, c: nl.sin(nl.multiply(x, 512.0)), np.sin(512 * WIDE_X)),
        (lambda x, y, c: nl.cos(nl.multiply(x, 512.0)), np.cos(512 * WIDE_X)),
        (lambda x, y, c: nl.where(nl.less(x, y), x, c), np.where(X < Y, X, COLUMN)),
        (lambda x, y, c: nl.where(nl.less(c, 0.0), 3.0, y), np.where(COLUMN < 0, 3, Y)),
        (lambda x, y, c: nl.where(nl.less(x, y), x, -1.0), np.where(X < Y, X, -1)),
        (lambda x, y, c: nl.matmul(x, y, transpose_x=True), WIDE_X.T @ Y),
        (lambda x, y, c: nl.matmul(x[:, :4], y), WIDE_X[:, :4] @ Y),
        (lambda x, y, c: nl.add(nl.transpose(x), nl.transpose(y)), (WIDE_X + Y).T),
        (
            lambda x, y, c: nl.softmax(nl.multiply(x, 128.0)),
            np.exp(128 * WIDE_X) / np.exp(128 * WIDE_X).sum(1)[:, None],
        ),
        (lambda x, y, c: nl.rms_norm(x, y[:1], 1, 12, 0.5), X / np.sqrt((WIDE_X**2).sum(1)[:, None] / 12 + 0.5) * Y[0]),
    ],
)
@pytest.mark.parametrize("target", ["trn1", "trn3"])
def test_values(body, expected, target):
    assert_close(lenient(body, X, Y, COLUMN, target=target), expected)


def test_tan():
    angles = np.array([[-20, -1, 0, 0.5, 1, 3, 100]], np.float32)
    assert_close(lenient(nl.tan, angles), np.tan(angles.astype(float)))


@pytest.mark.parametrize("name", ["floor", "ceil", "trunc"])
def test_rounding_to_whole_numbers(name):
    values = np.array([[0, 1e-10, 0.3, 0.5, 1, 1.5, 2.5, 3.7, 2**23 - 0.5, 2**24 + 2, 3e30, np.inf]], np.float32)
    values = np.vstack([values, -values])
    assert_same(lenient(getattr(nl, name), values), getattr(np, name)(values))


def test_bit_functions():
    words = integers(0, 2**16, 4, 6, dtype=np.uint16)
    results = lenient(lambda x: [nl.invert(x), nl.left_shift(x, 3), nl.bitwise_and(x, x[:, :1])], words)
    for result, expected in zip(results, [~words, words << 3, words & words[:, :1]], strict=True):
        assert_same(result, expected)


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean"])
@pytest.mark.parametrize(
    ("axis", "keepdims", "shape"), [(2, False, (4, 3)), (-1, True, (4, 3, 1)), ([1, 2], False, (4, 1))]
)
def test_reductions(name, axis, keepdims, shape):
    result = lenient(lambda x: getattr(nl, name)(x, axis, keepdims=keepdims), CUBE)
    assert_close(result, getattr(np, name)(WIDE_CUBE, tuple(np.atleast_1d(axis))).reshape(shape))


def test_var_keeps_its_axes():
    assert_close(lenient(lambda x: nl.var(x, 2), CUBE), WIDE_CUBE.var(2, keepdims=True))


def test_all():
    assert_same(lenient(lambda x: nl.all(x, 1), np.array([[1, 2], [0, 3], [0, 0]], np.float32)), [[1], [0], [0]])


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        (lambda half, full: nl.add(half, 1.0), "bfloat16"),
        (lambda half, full: nl.add(half, full), "float32"),
        (lambda half, full: nl.exp(full, dtype=nl.float16), "float16"),
        (lambda half, full: nl.mean(half, 1), "bfloat16"),
        (lambda half, full: nl.softmax(half), "bfloat16"),
        (lambda half, full: nl.dropout(half, 0.5, nl.float32), "float32"),
    ],
)
def test_result_dtypes(body, dtype):
    assert lenient(body, X.astype(BF16), Y).dtype.name == dtype


def test_rms_norm_rounds_its_steps_to_compute_dtype():
    result = lenient(lambda x: nl.rms_norm(x, nl.ones(x.shape, x.dtype), 1, 6, compute_dtype=nl.bfloat16), X)
    assert_same(result, result.astype(BF16))
    assert_close(result, X / np.sqrt((WIDE_X**2).mean(1, keepdims=True)), 2**-7)


def test_rand_is_even_and_repeats_with_its_seed():
    def body(seed):
        draws = []
        for _ in range(2):
            nl.random_seed(seed)
            draws.append(nl.rand((100, 100), nl.float32))
        return draws

    first, second = lenient(body, column(42, dtype=np.int32), target="trn3")
    assert_same(second, first)
    assert np.abs(np.histogram(first, 10, (0, 1))[0] - 1000).max() < 150  # Five standard deviations.
    with pytest.warns(emulator.KernelHazard, match="R2"):
        lenient(body, column(42, dtype=np.int32))


def test_dropout_of_everything_and_of_nothing():
    assert_same(lenient(nl.dropout, X, column(0, 1, 1, 0)), X * column(1, 0, 0, 1))


@pytest.mark.parametrize(
    ("rule", "body"),
    [
        ("N1", lambda x: nl.divide(x, x)),
        ("N1", lambda x: nl.mod(x, 2)),
        ("N1", lambda x: nl.fmod(x, 2)),
        ("N1", lambda x: nl.power(x, 2.0)),
        ("N1", lambda x: nl.prelu(x)),
        ("G9", lambda x: nl.abs_max(x, x)),
        ("M3", lambda x: nl.add(x, x[:1])),
        ("M3", lambda x: nl.add(x, x[:, :2])),
        ("N4", lambda x: nl.invert(x)),
        ("N12", lambda x: nl.sum(x, 0)),
        ("N12", lambda x: nl.max(x, [0, 1])),
        ("P20", lambda x: nl.add(1.0, 2.0)),
        ("P20", lambda x: nl.exp(1.0)),
    ],
)
def test_refusals(rule, body):
    with refused(rule):
        lenient(body, X)


@pytest.mark.parametrize("body", [nl.exp, nl.cos, nl.softmax, lambda x: nl.add(x, x), lambda x: nl.max(x, 1)])
def test_they_are_hazards(body):
    with refused("N14", "experimental"):
        on_tiles(body, X)
