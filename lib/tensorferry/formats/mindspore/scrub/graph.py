"""Remove the learned values from a MINDIR or ANF message, and keep what gives it its meaning."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorferry.blob import Blob
from tensorferry.formats.base import Output
from tensorferry.formats.mindspore.payloads import Located, stand_in
from tensorferry.formats.mindspore.schema import raw_field
from tensorferry.formats.mindspore.scrub import flow, keeping
from tensorferry.formats.mindspore.scrub.operators import Use, named_use
from tensorferry.formats.mindspore.scrub.survey import Role, Survey, Value
from tensorferry.formats.scrub import (
    NO_SETTING,
    Tally,
    check_no_overlap,
    check_unknown_fields,
    fill,
)
from tensorferry.formats.scrub.renaming import read, rename, without_value, write
from tensorferry.formats.tensor_export import some
from tensorferry.options import ScrubOptions
from tensorferry.proto.splicer import Splicer
from tensorferry.proto.tables import text

_UNKNOWN_USE = "scrubbed, although an unknown operator may need it as a shape or a setting"
_BUILT_IN_WORDS = ("U", "IO", "zeros", "ones", "normal")  # monads, and initializers of maps


class GraphScrub:
    """Scrubs `root` in place. Each located tensor is part of it, and has no payload field yet."""

    def __init__(self, root: Any, located: Sequence[Located], options: ScrubOptions) -> None:
        self.tally = Tally()
        self.splicer = Splicer()
        self.removed: defaultdict[str, list[str]] = defaultdict(list)  # names, by what they were
        self._options = options
        self._tensors = {id(each.holder.message): each.tensor for each in located}
        self._kept: set[int] = set()
        self._uses_of_tensors: dict[int, flow.Uses] = {}

        check_unknown_fields(root, options, self.tally)
        self._survey = survey = Survey(root)
        self._uses = flow.trace(survey.nodes, survey.functions)
        self._renamed = rename(survey.names, survey.constant_names)
        for name in self._renamed.values():
            self.removed["value printed in a name"].append(name)
        for message, descriptor in survey.free_text:
            if descriptor.name != "external_data" and any(read((message, descriptor))):
                self.removed["free text"].append(f"{message.DESCRIPTOR.name}.{descriptor.name}")
            message.ClearField(descriptor.name)
        for value in survey.values:
            self._scrub(value)
        payloads = {key: tensor.payload for key, tensor in self._tensors.items()}
        check_no_overlap((payloads[key] for key in self._kept), payloads.values())
        for index, each in enumerate(located):
            self._fill(each, str(index))

    def output(self, files: dict[str, Blob]) -> Output:
        details, warnings = self.tally.details(), self.tally.warnings()
        if emptied := sorted(set(self.removed.get(Role.SETTING.value, ()))):
            details["emptied_attributes"] = emptied
            warnings.append(f"{NO_SETTING}: {some(emptied)}")
        if self._options.drop_structural and self._options.fill in ("zeros", "random"):
            warnings.append("without its structural constants, the model may not load")
        return Output(files, warnings, details)

    def _scrub(self, value: Value) -> None:
        tensors = {id(m): self._tensors[id(m)] for m in value.tensors if id(m) in self._tensors}
        items = [each for site in value.sites for each in read(site) if not self._is_known(each)]
        if value.role is Role.CONSTANT:
            uses = self._uses.get(value.name, {})
            label = self._renamed.get(value.name, value.name)
        else:
            label = f"{without_value(value.operator)} {value.name}".strip()
            uses = {named_use(value.operator, value.name): label}
        self._uses_of_tensors |= dict.fromkeys(tensors, uses)

        held = keeping.Held(value, uses, items, list(tensors.values()))
        is_unique = self._survey.definitions[value.name] == 1
        if reason := keeping.reason_to_keep(held, self._options, is_unique=is_unique):
            self.tally.keep(reason, label)
            self._kept.update(tensors)
        elif not keeping.is_setting(held):
            if value.operator.startswith("Custom") and items and not held.is_one_number:
                self.tally.unknown(f"attribute {value.name!r} of {value.operator}", self._options)
            if keeping.may_be_structural(held) and not self._options.drop_structural:
                operator = without_value(uses[Use.UNKNOWN])
                self.tally.doubt(_UNKNOWN_USE, f"{label!r} ({operator})")
            if any(items):
                role = value.role if keeping.QUANTIZATION.isdisjoint(uses) else Role.QUANTIZATION
                self.removed[role.value].append(label)
            self._blank(value, uses, label)
        if self._renamed:  # a string may name a renamed node, as in a closure's type
            for site in value.sites:
                words = [text(each) for each in read(site) if isinstance(each, bytes)]
                if not self._renamed.keys().isdisjoint(words):
                    write(site, [self._renamed.get(each, each).encode() for each in words])

    def _is_known(self, item: Any) -> bool:
        """Whether it is a word that the graph's structure gives away in any case."""
        if not isinstance(item, bytes | str):
            return False
        word, survey = text(item), self._survey
        return word in _BUILT_IN_WORDS or any(
            word in names for names in (survey.functions, survey.primitives, survey.definitions)
        )

    def _blank(self, value: Value, uses: flow.Uses, label: str) -> None:
        """Python numbers and strings have no empty form, so lists keep their lengths."""
        is_noisy = self._options.fill == "random" and value.role is Role.CONSTANT
        for index, site in enumerate(value.sites):
            held = read(site)
            if isinstance(held[0], bytes | str):
                blanks = [each if self._is_known(each) else b"" for each in held]
            elif Use.SCALE in uses:
                blanks = [type(held[0])(1)] * len(held)
            elif isinstance(held[0], float) and is_noisy and Use.OFFSET not in uses:
                noise = fill.noise("float32", (), f"{label} {index}", self._options.seed)
                blanks = noise(0, len(held)).tolist()
            else:
                blanks = [type(held[0])(0)] * len(held)
            write(site, blanks)

    def _fill(self, located: Located, label: str) -> None:
        message, tensor = located.holder.message, located.tensor
        if id(message) in self._kept:
            payload = tensor.payload
        else:
            if "compression" in tensor.details:
                message.compression_type = 0
                tensor = replace(tensor, element_type=tensor.details["uncompressed_type"])
            uses = self._uses_of_tensors.get(id(message), {})
            payload = stand_in(tensor, label, self._options, keeping.fixed_value(tensor, uses))
        setattr(message, raw_field(message), self.splicer.stub(payload) if payload else b"")
