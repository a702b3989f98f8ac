"""The rules for kernels' source, which let a copy hold every line of it unchanged."""

import ast
from collections import defaultdict
from pathlib import Path

import nki_samples

ROOT = Path(nki_samples.__file__).parent
ALLOWED = {"nki", "math", "dataclasses", "enum"}


def modules(*folders):
    paths = [path for folder in folders for path in sorted((ROOT / folder).rglob("*.py"))]
    assert paths
    return [(path.relative_to(ROOT), ast.parse(path.read_text(encoding="utf-8"))) for path in paths]


def test_top_level_names_are_unique_across_kernels():
    homes = defaultdict(list)
    for path, tree in modules("kernels"):
        for statement in tree.body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                homes[statement.name].append(str(path))
                continue
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id != "__all__":
                    homes[node.id].append(str(path))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def is_allowed(node, path, tree):
    if isinstance(node, ast.Import):
        return all(alias.name.partition(".")[0] in ALLOWED for alias in node.names)
    if not node.level:
        return node.module.partition(".")[0] in ALLOWED
    origin = (ROOT / path).parents[node.level - 1].joinpath(*(node.module or "").split("."))
    return (
        node in tree.body
        and origin.with_suffix(".py").is_file()
        and origin.relative_to(ROOT).parts[0] in ("kernels", path.parts[0])
        and not any(alias.asname or alias.name == "*" for alias in node.names)
    )


def test_kernels_import_only_nki_three_standard_modules_and_names_of_siblings():
    faults = [
        f"{path}:{node.lineno}: {ast.unparse(node)}"
        for path, tree in modules("kernels", "tutorials")
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom) and not is_allowed(node, path, tree)
    ]
    assert faults == []
