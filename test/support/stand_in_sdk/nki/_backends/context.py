from contextlib import contextmanager
from types import SimpleNamespace


@contextmanager
def nki_ir_context():
    context = SimpleNamespace(open=True)
    try:
        yield context
    finally:
        context.open = False
