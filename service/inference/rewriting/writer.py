"""Writing ONNX nodes as function calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir


class Writer:
    """Collects new nodes. An input that isn't a value becomes a constant of `graph`."""

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self.nodes: list[ir.Node] = []
        self._graph, self._prefix = graph, prefix

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        name = f"{self._prefix}.{len(self.nodes)}"
        values = [
            each if isinstance(each, ir.Value) else constant(self._graph, each, f"{name}.{place}")
            for place, each in enumerate(inputs)
        ]
        self.nodes.append(ir.node(operator, values, attributes, name=name, outputs=[ir.Value(name=name)]))
        return self.nodes[-1].outputs[0]


def constant(graph: ir.Graph, content: Any, name: str) -> ir.Value:
    value = ir.Value(name=name, const_value=ir.tensor(np.asarray(content), name=name))
    graph.register_initializer(value)
    return value


def known_sides(value: ir.Value) -> Sequence[int]:
    """Its shape after the batch; or nothing, unless all of that is fixed."""
    sides = (value.shape or ())[1:]
    known = [side for side in sides if isinstance(side, int) and side > 0]
    return known if len(known) == len(sides) else ()
