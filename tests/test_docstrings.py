"""ruff checks that an Args section is complete, but not that there is one."""

import ast

from tests.support.processes import ROOT


def public_functions(node):
    for child in ast.iter_child_nodes(node):
        name = getattr(child, "name", "_")
        if name == "__init__" or not name.startswith("_"):
            yield from public_functions(child) if isinstance(child, ast.ClassDef) else [child]


def test_every_public_function_explains_its_parameters():
    unexplained = [
        f"{path.relative_to(ROOT)}:{function.lineno}"
        for package in ("corral", "trainer_service", "workers")
        for path in (ROOT / package).rglob("*.py")
        for function in public_functions(ast.parse(path.read_bytes()))
        if {a.arg for a in ast.walk(function.args) if isinstance(a, ast.arg)} - {"self", "cls"}
        and "override" not in map(ast.unparse, function.decorator_list)
        and "Args:" not in (ast.get_docstring(function) or "")
    ]
    assert not unexplained
