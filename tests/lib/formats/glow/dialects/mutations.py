"""Damage a model's graph in one place."""

import onnx

from tensorferry.errors import RefusedError
from tests.lib.formats.glow.dialects.models import translated

_INTEGERS = (0, 1, -1, 2, 3, 7, 1 << 31, 1 << 57, (1 << 63) - 1, -(1 << 63))
_FLOATS = (0.0, -1.0, 1e-45, 3e38, float("inf"), float("nan"))


def survives_mutation(source, chance):
    """Whether it is still translated. Raises if the result is invalid, or the error no refusal."""
    proto = onnx.ModelProto()
    proto.CopyFrom(source)
    _mutate(proto.graph, chance)
    try:
        document = translated(proto, assume=True)
    except RefusedError:
        return False
    onnx.checker.check_model(document.serialize().whole(), full_check=True)
    return True


def _mutate(graph, chance):
    node = chance.choice(graph.node)
    members = [each for each in node.attribute if not each.name.startswith(("i0_", "i1_", "i2_"))]
    roll = chance.random()
    if roll < 0.5 and members:
        _mutate_attribute(chance.choice(members), chance)
    elif roll < 0.7 or not graph.input:
        names = [each.name for each in (*graph.input, *graph.initializer, *graph.output)]
        _mutate_list(chance.choice((node.input, node.output)), [*names, ""], chance)
    else:
        declared = chance.choice([*graph.input, *graph.output]).type.tensor_type
        extents = [dim.dim_value for dim in declared.shape.dim]
        _mutate_list(extents, _INTEGERS, chance)
        declared.shape.ClearField("dim")
        for extent in extents:
            declared.shape.dim.add(dim_value=extent)


def _mutate_attribute(attribute, chance):
    if chance.random() < 0.2:
        name = attribute.name
        attribute.CopyFrom(onnx.helper.make_attribute(name, chance.choice((1, 0.5, "i8", [1.5]))))
    elif attribute.type == attribute.INT:
        attribute.i = chance.choice(_INTEGERS)
    elif attribute.type == attribute.FLOAT:
        attribute.f = chance.choice(_FLOATS)
    elif attribute.type == attribute.STRING:
        attribute.s = chance.choice((b"", b"bool", b"index64", b"ui8fused", b"float16", b"NCHW"))
    elif attribute.type == attribute.FLOATS:
        _mutate_list(attribute.floats, _FLOATS, chance)
    else:
        _mutate_list(attribute.ints, _INTEGERS, chance)


def _mutate_list(values, choices, chance):
    roll = chance.random()
    if roll < 0.2 or not values:
        values.append(chance.choice(choices))
    elif roll < 0.4:
        del values[chance.randrange(len(values)) :]
    else:
        values[chance.randrange(len(values))] = chance.choice(choices)
