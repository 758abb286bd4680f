"""How MindSpore names things in a graph."""

import re

from tensorferry.proto.tables import text

# Up to release 1.4 a constant's name holds its value in brackets, as in
# `[ValueNode]10(Tensor(shape=[2], dtype=Float32, value= [0.25 0.28])):4`.
_PRINTED = re.compile(r"\((?:.*\)|.*)", re.S)


def without_value(name: str | bytes) -> str:
    return _PRINTED.sub("", text(name), count=1)


def parameter_name(name: str | bytes) -> str:
    """A parameter is `<graph>:<name>`, and that name is its tag in a checkpoint."""
    graph, colon, own = text(name).partition(":")
    return own if colon else graph
