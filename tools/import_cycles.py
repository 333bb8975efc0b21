"""Fails if a file of the package is in an import cycle, or imports another by a string, which could hide one.

Imports inside functions and under `TYPE_CHECKING` count. Only a package's `__init__.py` may import by string, for its
lazy public names.
"""

import ast
import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path


def faults(root: Path) -> Iterator[str]:
    """What is wrong with the imports of the package in the folder `root`."""
    files = {_name(path.relative_to(root.parent)): path for path in sorted(root.rglob("*.py"))}
    graph = {}
    for name, path in files.items():
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        graph[name] = {each for node in nodes for each in _imported(node, package, files) if each != name}
        for node in nodes if path.stem != "__init__" else ():
            if _imports_by_string(node, root.name):
                yield f"{path}:{node.lineno} imports by a string; use an import statement."
    while True:
        try:
            return graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            graph[cycle[0]].remove(cycle[1])
            yield "an import cycle: " + " -> ".join(cycle)


def _name(path: Path) -> str:
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


def _imported(node: ast.AST, package: str, modules: dict[str, Path]) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names if alias.name in modules]
    if not isinstance(node, ast.ImportFrom):
        return []
    above = [package.rsplit(".", node.level - 1)[0]] if node.level else []
    source = ".".join([*above, *filter(None, [node.module])])
    names = (f"{source}.{alias.name}" for alias in node.names)
    return [name if name in modules else source for name in names if source in modules]


def _imports_by_string(node: ast.AST, package: str) -> bool:
    if not isinstance(node, ast.Call) or not ast.unparse(node.func).endswith(("import_module", "__import__")):
        return False
    texts = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    return any(text.startswith((package, ".")) for text in texts[:1])


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or None)
