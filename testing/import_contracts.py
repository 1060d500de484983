"""Contracts for import-linter, which cover what its own contracts and ruff do not see."""

import ast
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class _ListingContract(Contract):
    """A contract that is broken if `findings` yields anything."""

    def findings(self, graph: ImportGraph) -> Iterator[str]:
        raise NotImplementedError

    def check(self, graph: ImportGraph, verbose: bool, **kwargs: object) -> ContractCheck:
        findings = sorted(self.findings(graph))
        return ContractCheck(kept=not findings, metadata={"findings": findings})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for finding in check.metadata["findings"]:
            output.print_error(f"- {finding}", bold=False)
        output.new_line()


class AcyclicInits(_ListingContract):
    """No cycle passes through a package's `__init__.py`.

    `acyclic_siblings` compares the children of a package, so it misses a module that imports its own package.
    """

    def findings(self, graph: ImportGraph) -> Iterator[str]:
        for package in graph.modules:
            for importer in graph.find_modules_that_directly_import(package) & graph.find_descendants(package):
                if chain := graph.find_shortest_chain(package, importer):
                    yield " -> ".join([*chain, package])


class PrivateNames(_ListingContract):
    """No root package imports a private module or name of another, or reads one as an attribute.

    ruff's rules for this leave out names that only annotations use, and the files that may use torch's private names.
    """

    def findings(self, graph: ImportGraph) -> Iterator[str]:
        roots = set(self.session_options["root_packages"])
        for file, line, name in _uses(roots):
            owner, *parts = name.split(".")
            if owner in roots - {file.parts[0]} and any(map(_is_private, parts)):
                yield f"{file}:{line} uses {name}"


class PrivateTorch(_ListingContract):
    """Only a `_torch_private.py` imports a private module or name of torch. ruff's `SLF001` does not see imports."""

    def findings(self, graph: ImportGraph) -> Iterator[str]:
        for file, line, name in _uses(self.session_options["root_packages"]):
            owner, *parts = name.split(".")
            if owner == "torch" and any(map(_is_private, parts)) and file.name != "_torch_private.py":
                yield f"{file}:{line} uses {name}"


class ForbiddenNames(_ListingContract):
    """The `source_packages` use none of the `names`. A `forbidden` contract knows only modules, not what they hold."""

    source_packages = fields.ListField(subfield=fields.StringField())
    names = fields.ListField(subfield=fields.StringField())

    def findings(self, graph: ImportGraph) -> Iterator[str]:
        for file, line, name in _uses(self.source_packages):
            if name in self.names:
                yield f"{file}:{line} uses {name}"


def _uses(packages: Iterable[str]) -> Iterator[tuple[Path, int, str]]:
    """Each imported name in these packages, with its line and its file, whose path begins at the root package."""
    for package in packages:
        root, *below = package.split(".")
        folder = Path(find_spec(root).origin).parent
        for file in folder.joinpath(*below).rglob("*.py"):
            for line, name in set(_imported_names(ast.parse(file.read_bytes()))):
                yield file.relative_to(folder.parent), line, name


def _imported_names(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """The line and the full name of everything that is imported, or read as an attribute of something imported."""
    full_names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield node.lineno, alias.name
                root = alias.name.partition(".")[0]
                full_names[alias.asname or root] = alias.name if alias.asname else root
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            for alias in node.names:
                yield node.lineno, f"{node.module}.{alias.name}"
                full_names[alias.asname or alias.name] = f"{node.module}.{alias.name}"
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            is_dotted_name = all(map(str.isidentifier, rest.split(".")))
            if first in full_names and (is_dotted_name or _is_private(node.attr)):
                yield node.lineno, f"{full_names[first]}.{rest}"


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")
