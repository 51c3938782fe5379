"""Jinja's sandbox keeps a template from the machine. This one also bounds its time and its values' sizes."""

import time
from collections.abc import Mapping, Sized
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.visitor import NodeTransformer

from qtool.system import input_limits

_LARGEST = 2 * input_limits.ROW_CHARACTERS
_LARGEST_EXPONENT = 64
_CHECK_FILTER = "_check_limits"


def _size(value: object) -> int:
    """Return an integer's magnitude, or the length of a string or a container. Other values count as 0."""
    if isinstance(value, int):
        return abs(value)
    if isinstance(value, Sized):
        return len(value)
    return 0


def _too_large() -> SecurityError:
    return SecurityError(f"it makes a number or a length over {_LARGEST:,}")


def _checked(node: nodes.Node) -> nodes.Filter:
    """Return the syntax tree of `node | _check_limits`."""
    # Jinja takes a node's fields only by position. The last four say that the filter has no arguments.
    return nodes.Filter(node, _CHECK_FILTER, [], [], None, None, lineno=node.lineno)


class _CheckInserter(NodeTransformer):
    """Rewrites a template so that the limits are checked at each step that can grow a value or repeat."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):  # Even an empty loop checks the time on each turn.
            node.body.insert(0, nodes.ExprStmt(_checked(nodes.Const(0))))
        if isinstance(node, nodes.CallBlock):  # Jinja needs a bare call here, so the check comes off again.
            node.call = node.call.node  # type: ignore[assignment]
        can_grow = isinstance(node, nodes.Call | nodes.Filter | nodes.Concat | nodes.BinExpr)
        is_large_constant = isinstance(node, nodes.Const) and _size(node.value) > _LARGEST
        return _checked(node) if can_grow or is_large_constant else node


class Sandbox(ImmutableSandboxedEnvironment):
    # One use of these operators could exhaust time or memory, so their operands are checked beforehand.
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, **options: Any) -> None:
        super().__init__(optimized=False, **options)  # The optimizer would run steps without the checks.
        self._deadline = 0.0

        @jinja2.pass_context  # Jinja never runs a filter that takes the context while it compiles.
        def check_limits(context: Context, value: object) -> object:
            if time.thread_time() > self._deadline:
                raise SecurityError(f"it takes over {input_limits.TEMPLATE_SECONDS} seconds")
            if _size(value) > _LARGEST:
                raise _too_large()
            return value

        self.filters[_CHECK_FILTER] = check_limits

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*" and _size(left) * _size(right) > _LARGEST:
            raise _too_large()
        if operator == "**" and _size(right) > _LARGEST_EXPONENT:
            raise _too_large()
        return super().call_binop(context, operator, left, right)

    def load(self, source: str) -> jinja2.Template:
        if len(source) > input_limits.TEMPLATE_CHARACTERS:
            raise SecurityError(f"it is longer than {input_limits.TEMPLATE_CHARACTERS:,} characters.")
        tree = _CheckInserter().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def render(self, template: jinja2.Template, variables: Mapping[str, Any]) -> str:
        self._deadline = time.thread_time() + input_limits.TEMPLATE_SECONDS
        pieces = []
        length = 0
        for piece in template.generate(variables):
            pieces.append(piece)
            length += len(piece)
            if length > _LARGEST:
                raise _too_large()
        return "".join(pieces)
