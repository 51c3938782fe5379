"""Finds every GPU kernel in qtool's source, so that no list of them has to be kept."""

import ast
import re
from pathlib import Path

from qtool.kernels import gpu

_PACKAGE = Path(gpu.__file__).parent


def _is_jitted(node):
    decorators = node.decorator_list if isinstance(node, ast.FunctionDef) else []
    return any(ast.unparse(decorator).startswith("triton.jit") for decorator in decorators)


def _called_names(function):
    calls = (ast.unparse(node.func) for node in ast.walk(function) if isinstance(node, ast.Call))
    return {name.rpartition(".")[2] for name in calls if not name.startswith("tl.")}


def _triton_kernels():
    """A kernel is a public function of Triton's that no other one calls."""
    functions = {
        f"{path.stem}.{node.name}": node
        for path in _PACKAGE.glob("*.py")
        for node in ast.parse(path.read_text()).body
        if _is_jitted(node)
    }
    called = set().union(*map(_called_names, functions.values()))
    return {name for name, node in functions.items() if node.name not in called and node.name[0] != "_"}


def _cuda_kernels():
    """device.h defines the macro that comes before each."""
    source = "".join(path.read_text() for path in _PACKAGE.rglob("*.cu"))
    return {f"cuda.{name}" for name in re.findall(r"^KERNEL\(.*\)\s+void (\w+)\(", source, re.MULTILINE)}


def names():
    """Return each kernel as `Launch.kernel` names it."""
    return _triton_kernels() | _cuda_kernels()
