"""Each package imports only from those below it."""

import ast
import re
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import looprules

PACKAGE = Path(looprules.__file__).parent
FREE_FOR_ALL = {"errors", "target"}
MAY_IMPORT = {
    "errors": set(),
    "target": set(),
    "tir": set(),
    "script": {"tir"},
    "ops": {"tir", "script"},
    "analysis": {"tir"},
    "primitives": {"tir", "analysis"},
    "autodiff": {"tir", "analysis", "primitives"},
    "rules": {"tir", "analysis", "primitives"},
    "cuda_emit": {"tir", "analysis"},
    "runtime": {"tir", "cuda_emit"},
    "driver": {"tir", "analysis", "primitives", "rules", "cuda_emit", "runtime"},
}
# Within a package, a part imports only from those before it. "*" is any file that is not named.
ORDER = {
    "tir/parser": "text source scope expressions function *",
    "analysis": "memo arith index_maps numerics memory patterns approximation verify *",
    "analysis/patterns": "* chain contraction intrinsics indexed top_k",
    "analysis/verify": "report model *",
    "primitives": "handles support annotate normalize loops compute cache chain reduction hardware indexed "
    "recurrence trace *",
    "rules": "engine rows windows scan gemm direct attention fallback indexed * defaults",
    "cuda_emit": "program kernel_ir threads memory reductions scalar text vector tensor_core lower emit",
    "torch": "lowering compiler *",
    "runtime": "memo disk_cache workspace sized_program arrays cpu gpu * kernel",
}
# Parsing these alone takes a tenth of the time that whole files take.
IMPORT = re.compile(r"(?m)^ *((?:from [\w.]+ )?import (?:\([^)]*\)|.*))")


@cache
def imports_of(path: Path) -> set[str]:
    """The full name of all that a file imports, inside functions too."""
    package = path.relative_to(PACKAGE.parent).parent.parts
    names = set()
    for node in ast.parse("\n".join(IMPORT.findall(path.read_text(encoding="utf-8")))).body:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            names |= {".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names}
    return names


def files_of(room: str) -> list[Path]:
    return sorted((PACKAGE / room).rglob("*.py")) or [PACKAGE / f"{room}.py"]


@pytest.mark.parametrize("room", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(room):
    allowed = {room} | MAY_IMPORT[room] | FREE_FOR_ALL
    wrong = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in files_of(room)
        for name in imports_of(path)
        if (parts := name.split("."))[0] == "looprules" and not allowed & set(parts[1:2])
    ]
    assert not wrong


@pytest.mark.parametrize("package", ORDER)
def test_a_subpackage_imports_only_those_before_it(package):
    order, root, prefix = ORDER[package].split(), PACKAGE / package, f"looprules.{package.replace('/', '.')}."
    assert {path.parent.name for path in root.glob("*/__init__.py")} <= set(order)

    def rank(part):
        return order.index(part if part in order else "*")

    wrong = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in files_of(package)
        for name in imports_of(path)
        if name.startswith(prefix)
        and path != root / "__init__.py"
        and rank(name.removeprefix(prefix).split(".")[0])
        > rank(path.relative_to(root).with_suffix("").parts[0])
    ]
    assert not wrong


def test_no_files_import_one_another():
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports_of(path)}
        for module, path in modules.items()
    }
    # Nodes print themselves and overload operators, through imports inside those methods.
    graph["looprules.tir.nodes"].remove("looprules.tir.printer")
    graph["looprules.tir.operators"].clear()
    TopologicalSorter(graph).prepare()


def test_every_package_has_its_place():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert packages - set(MAY_IMPORT) <= {"cli", "torch"}


def test_sympy_and_isl_stay_inside_analysis():
    users = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if any(name.split(".")[0] in ("sympy", "islpy") for name in imports_of(path))
    }
    assert users == {"analysis"}


def test_no_module_hides_a_public_function():
    modules = {path.stem for path in PACKAGE.iterdir()}
    assert not [name for name in looprules.__all__ if name in modules and callable(getattr(looprules, name))]


def test_importing_loads_no_heavy_or_optional_library():
    code = "import sys, looprules; print(*sys.modules)"
    run = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, cwd=PACKAGE.parent
    )
    assert not set(run.stdout.split()) & {
        "torch",
        "tvm",
        "cupy",
        "pycuda",
        "cuda",
        "sympy",
        "tqdm",
        "pygments",
    }


def test_a_fresh_import_has_every_public_name():
    check = """
import looprules as lr
for module in (lr, lr.ops, lr.rules, lr.script):
    assert not [name for name in module.__all__ if not hasattr(module, name) or name not in dir(module)], module
"""
    subprocess.run([sys.executable, "-c", check], check=True)
