"""A class's name says which class it is, wherever a reader meets it."""

import ast
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(str(path.relative_to(SOURCE)))
    assert "ShardedTensor" in files
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
