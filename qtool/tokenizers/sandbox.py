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


def _size(value: object) -> int:
    return abs(value) if isinstance(value, int) else len(value) if isinstance(value, Sized) else 0


def _too_large() -> SecurityError:
    return SecurityError(f"it makes a number or a length over {_LARGEST:,}")


class _Watched(NodeTransformer):
    """Passes the value of each step that can grow or repeat through the filter `_watch`."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(self._watch(nodes.Const(0))))
        if isinstance(node, nodes.CallBlock):
            node.call = node.call.node  # type: ignore[assignment]  # which must stay a bare call
        steps = nodes.Call | nodes.Filter | nodes.Concat | nodes.BinExpr
        large = isinstance(node, nodes.Const) and _size(node.value) > _LARGEST
        return self._watch(node) if isinstance(node, steps) or large else node

    @staticmethod
    def _watch(node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, "_watch", [], [], None, None, lineno=node.lineno)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, **options: Any) -> None:
        super().__init__(optimized=False, **options)  # the optimizer would run steps unwatched
        self._deadline = 0.0

        @jinja2.pass_context
        def watch(context: Context, value: object) -> object:
            if time.thread_time() > self._deadline:
                raise SecurityError(f"it takes over {input_limits.TEMPLATE_SECONDS} seconds")
            if _size(value) > _LARGEST:
                raise _too_large()
            return value

        self.filters["_watch"] = watch

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if (_size(left) * _size(right) > _LARGEST) if operator == "*" else _size(right) > 64:
            raise _too_large()
        return super().call_binop(context, operator, left, right)

    def load(self, source: str) -> jinja2.Template:
        if len(source) > input_limits.TEMPLATE_CHARACTERS:
            raise SecurityError(f"it is longer than {input_limits.TEMPLATE_CHARACTERS:,} characters.")
        return self.from_string(_Watched().visit(self.parse(source)).set_environment(self))

    def render(self, template: jinja2.Template, variables: Mapping[str, Any]) -> str:
        self._deadline, pieces, length = time.thread_time() + input_limits.TEMPLATE_SECONDS, [], 0
        for piece in template.generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > _LARGEST:
                raise _too_large()
        return "".join(pieces)
