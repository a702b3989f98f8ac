"""Warnings on forms that the open front end refuses or gets wrong, each beside the rewrite that it suggests."""

import pytest

from support.linting import assert_marked_lines_are_reported, kernel, module

BODIES = {
    "range": """
        steps = range(n)  # warning P13
        a = list(range(n))  # warning P13
        for i in range(n) if x else items:  # warning P13
            pass
        for i in range(0, n, 2):
            b = range(i)  # warning P13
    """,
    "headers": """
        if items[0].size > 1:  # warning P26
            a = items[0].size
        elif x.get().ready():  # warning P26
            pass
        while items[n].next.size > 0:  # warning P26
            break
        for piece in x.span(n).split(128):  # warning P26
            pass
        for i in range(items[0].size):  # warning P26
            pass
        first = items[0]
        for piece in first.span.split(x.shape[0]):
            items[1].add(piece)
    """,
    "skipped operands": """
        a = n > 0 and items[0].size > 1  # warning P26
        b = items[0].size > 1 or n > 0
        c = items[0].size if n > 0 else 0  # warning P26
        d = 0 if n == 0 else max(1, items[0].size)  # warning P26
        e = 1 if items[0].size > 0 else items[1]
        assert n == 0, f"{items[0].name} is left over"  # warning P26
        assert items[0].size > 0, f"{x.shape[0]} rows"
    """,
    "floats against ints": """
        half = n / 2
        a = half == 0  # warning P22
        b = 1 != half  # warning P22
        c = half > 0  # warning P22
        d = 0 < half <= 1  # warning P22
        e = half >= 0 and half < 1
        f = float(n) == 0.0 or n == 0
    """,
    "nested assignment": """
        x.rows.total = n  # warning P7
        x.rows.count += 1  # warning P7
        rows = x.rows
        rows.total = x.rows.count
        items[0].total = n
        x.rows.totals[0] = n
    """,
    "methods of a slice": """
        a = items[1:].index(n)  # warning P17
        rest = items[1:]
        rest.append(n)  # warning P17
        rest = list(items[1:])
        rest.append(n)
        items[0].append(n)
        b = t[0:64].reshape((32, 128))
    """,
    "membership": """
        table = {"a": 1}
        a = "a" in table  # warning P17
        b = "a" not in table  # warning P17
        c = table.get("a") != None or "a" in table.keys() or n in items
    """,
    "isinstance": """
        a = isinstance(n, (int, float))  # warning P13
        kinds = (int, float)
        b = isinstance(n, kinds)  # warning P13
        c = isinstance(x, nl.NkiTensor)  # warning P13
        d = isinstance(n, int) or isinstance(n, tuple)
    """,
}


@pytest.mark.parametrize("name", BODIES)
def test_kernel_body(tmp_path, name):
    assert_marked_lines_are_reported(tmp_path, {"k.py": kernel(BODIES[name])})


def test_an_annotation_is_enough_for_a_warning_but_not_for_an_error(tmp_path):
    source = """
        @dataclass
        class Cache(nl.NKIObject):
            kept: dict[str, int]
            scale: float
            def has(self, name):
                return name in self.kept or self.scale > 0  # warning P17, warning P22
        @nki.jit
        def kernel(cache: Cache, rate: float, cap: float | None, count: int, either: int | float):
            a = rate == 0  # warning P22
            b = cap <= count  # warning P22
            c = count == 0 or either == 0 or rate % 2
            rate = int(rate)
            return rate == 0 or cache.has("a")
    """
    assert_marked_lines_are_reported(tmp_path, {"k.py": module(source)})


def test_host_code_is_left_alone(tmp_path):
    source = """
        SIZES = tuple(range(4))
        class Config(nl.NKIObject):
            def on_host(self):
                self.plan.steps = range(4)
        @nki.jit
        def kernel(config: Config):
            return SIZES
    """
    assert_marked_lines_are_reported(tmp_path, {"k.py": module(source)})
