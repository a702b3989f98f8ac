import re
from pathlib import Path

from nki_samples import emulator


def test_the_docs_list_exactly_the_rules_that_the_emulator_can_name():
    sources = "".join(path.read_text() for path in Path(emulator.__file__).parent.rglob("*.py"))
    page = (Path(__file__).parents[3] / "docs/rules.md").read_text()
    assert set(re.findall(r"^\| ([A-Z]\d+) \|", page, re.MULTILINE)) == set(re.findall(r'"([GKLMNPRT]\d+)"', sources))
