"""Undo the plain writer's spelling: its names, and the values that it invents."""

from collections import UserDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import onnx

from tensorferry.errors import RefusedError
from tensorferry.formats.glow.dialects.lowering import check_counts
from tensorferry.formats.glow.dialects.node import attributes_of
from tensorferry.formats.glow.dialects.refusals import blame, require
from tensorferry.formats.glow.dialects.registry import IGNORED, RULES, Plain, Role, Rule, Sandwich
from tensorferry.formats.glow.dialects.translation import Translation, subject_of, why_not
from tensorferry.limits import KIB

MAX_CONSTANT_BYTES = 4 * KIB  # of an initializer that stands for an attribute


class Spelled(UserDict[str, Any]):
    """Attributes that answer to Glow's names, whatever their case and underscores."""

    def __init__(self, written: dict[str, Any], plain: Plain) -> None:
        super().__init__({**plain.omitted, **written})
        for name, spelling in plain.renamed.items():
            if spelling in written:
                self[name] = written[spelling]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(_key(str(name)))

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(_key(name))

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(_key(name), value)


def _key(name: str) -> str:
    return name.replace("_", "").lower()


@dataclass(eq=False)
class Step:
    subject: str
    name: str
    op_type: str
    rule: Rule
    plain: Plain
    attributes: Spelled
    inputs: list[str]  # those that the rule uses
    outputs: list[str]
    constants: dict[str, str]  # attribute: the value that holds it
    # The operands, by position, that the writer had put behind a Transpose of its own.
    mirrored: set[int] = field(default_factory=set)
    mirrored_result: bool = False


def read_steps(translation: Translation) -> tuple[list[Step], list[onnx.TensorProto]]:
    """Return the Glow nodes, and the initializers that are not attributes in disguise."""
    protos = [each for each in translation.source.node if each.op_type not in IGNORED]
    lists = {
        name: attributes_of(each).get("value")
        for each in protos
        if each.op_type == "Constant"
        for name in each.output
    }
    steps = [_step(each) for each in protos if each.op_type != "Constant"]
    weights = _read_constants(translation, steps, lists)
    steps = _without_mirrors(steps)
    _rename_second_results(
        steps, [each.name for each in weights] + [each.name for each in translation.source.input]
    )
    return steps, weights


@cache
def _rules_by_op_type() -> dict[str, list[tuple[Rule, Plain]]]:
    found = defaultdict(list)
    for rule in RULES.values():
        if rule.plain:
            for op_type in rule.plain.op_types or [rule.kind]:
                found[op_type].append((rule, rule.plain))
    return dict(found)


def _step(proto: onnx.NodeProto) -> Step:
    written = attributes_of(proto)
    known = [] if proto.domain else _rules_by_op_type().get(proto.op_type, [])
    matching = [(rule, plain) for rule, plain in known if not plain.when or plain.when(written)]
    if not matching:
        raise RefusedError(f"{subject_of(proto, proto.op_type)}: {why_not(proto.op_type)}")
    rule, plain = matching[0]
    subject = subject_of(proto, proto.op_type or rule.kind)
    count = len(rule.roles) if plain.constants else len(proto.input)
    inputs, extra = proto.input[:count], proto.input[count:]
    with blame(subject):
        require(len(extra) <= len(plain.constants), f"it has {len(proto.input)} operands")
        # A sandwiched node has one output for each Transpose that it swallowed.
        check_counts(rule, len(inputs), 1 if plain.sandwich else len(proto.output))
    used = [name for at, name in enumerate(inputs) if rule.role(at) != Role.UNUSED]
    attributes = Spelled(written, plain)
    constants = dict(zip(plain.constants, extra, strict=False))
    constants |= {name: name for name in plain.loose if name not in attributes}
    outputs = _by_result(proto, rule, plain)
    return Step(
        subject, proto.name, proto.op_type, rule, plain, attributes, used, outputs, constants
    )


def _by_result(proto: onnx.NodeProto, rule: Rule, plain: Plain) -> list[str]:
    """Put the outputs in the order of the results: the writer lists the saved ones first."""
    outputs = list(proto.output)
    if rule.results == 2 and len(outputs) == 2 and outputs[1] == proto.name:
        outputs.reverse()
    return outputs


def _read_constants(
    translation: Translation, steps: Sequence[Step], lists: dict[str, Any]
) -> list[onnx.TensorProto]:
    """Turn invented initializers back into attributes, and return the others.

    Their names repeat. They follow the weights, and are in the opposite order to their nodes.
    """
    tensors = list(translation.source.initializer)
    places: defaultdict[str, list[int]] = defaultdict(list)
    for at, tensor in enumerate(tensors):
        places[tensor.name].append(at)
    shared = {name for name, found in places.items() if len(found) == 1}
    taken = set()
    for step in steps:
        with blame(step.subject):
            for attribute, name in step.constants.items():
                if name in lists:
                    step.attributes[attribute] = lists[name]
                    continue
                require(places[name], f"the initializer {name!r} that it needs is absent")
                at = places[name][0] if name in shared else places[name].pop()
                taken.add(at)
                step.attributes[attribute] = _numbers(translation, tensors[at])
    return list(
        _distinct(translation, [each for at, each in enumerate(tensors) if at not in taken])
    )


def _numbers(translation: Translation, tensor: onnx.TensorProto) -> list[float]:
    with blame(f"tensor {tensor.name!r}"):
        element, payload = translation.payload(tensor)
        require(payload.size <= MAX_CONSTANT_BYTES, "it is too large to be an attribute")
        require(element.dtype != "bfloat16", "an attribute cannot be bfloat16")
    numbers: list[float] = np.frombuffer(payload.whole(), element.dtype).tolist()
    return numbers


def _distinct(
    translation: Translation, tensors: Sequence[onnx.TensorProto]
) -> Iterator[onnx.TensorProto]:
    """A Splat that several PRelus share is written once for each."""
    first: dict[str, onnx.TensorProto] = {}
    for tensor in tensors:
        twin = first.setdefault(tensor.name, tensor)
        if twin is tensor:
            yield tensor
            continue
        alike = (twin.dims, twin.data_type) == (tensor.dims, tensor.data_type)
        require(
            alike and _numbers(translation, twin) == _numbers(translation, tensor),
            f"tensor {tensor.name!r}: two different initializers have this name",
        )


def _without_mirrors(steps: Sequence[Step]) -> list[Step]:
    """Remove the Transposes that the writer added, which it names after their node."""
    transposes = {
        step.name: step
        for step in steps
        if step.rule.kind == "Transpose" and len(step.outputs) == 1
    }
    mirrors = set()
    for step in steps:
        if step.plain.sandwich != Sandwich.MIRRORED:
            continue
        for at, name in enumerate(step.inputs[: step.plain.sandwiched]):
            mirror = transposes.get(name)
            if mirror and name == f"{step.name}_{mirror.inputs[0]}_in_transpose":
                step.inputs[at] = mirror.inputs[0]
                step.mirrored.add(at)
                mirrors.add(mirror)
        name = f"{step.name}_out_transpose"
        if step.outputs == [name] and name in transposes:
            step.outputs, step.mirrored_result = transposes[name].outputs, True
            mirrors.add(transposes[name])
    return [step for step in steps if step not in mirrors]


def second_result(step: Step) -> str:
    return f"{step.name}_out_1"


def _rename_second_results(steps: Sequence[Step], sources: Sequence[str]) -> None:
    """A reader of result 1 puts its own operand's position in the name, where the 1 belongs."""
    pairs = {step.name: step for step in steps if step.rule.results == 2}
    defined = {*sources, *(name for step in steps for name in step.outputs)}
    for step in steps:
        for at, name in enumerate(step.inputs):
            maker, _, position = name.rpartition("_out_")
            if maker in pairs and position.isdigit() and name not in defined:
                step.inputs[at] = second_result(pairs[maker])
