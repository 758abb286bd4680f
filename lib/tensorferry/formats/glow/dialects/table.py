"""The manual's tables of kinds. Run this module to print them."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tensorferry.formats.glow.dialects.registry import IGNORED, REFUSED, RULES, Rule, Sandwich


def tables() -> str:
    """Markdown. Kinds of one family share a row where there is the same to say of them."""
    translated: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for rule in sorted(RULES.values(), key=lambda rule: (_family(rule), rule.kind)):
        translated[_family(rule), rule.limits, "; ".join(_losses(rule))].append(rule.kind)
    rows = [(family, ", ".join(kinds), *rest) for (family, *rest), kinds in translated.items()]
    return "\n".join(
        [
            _table(("Family", "Kinds", "Refused", "Lost in the plain dialect (default)"), rows),
            _table(("Refused kinds", "Why"), _by_reason(REFUSED)),
            _table(("Kinds that are left out", "Why"), _by_reason(IGNORED)),
        ]
    )


def _family(rule: Rule) -> str:
    """The first line of its module's docstring."""
    return (inspect.getdoc(inspect.getmodule(rule.lower)) or "").splitlines()[0].rstrip(".")


def _losses(rule: Rule) -> Iterator[str]:
    plain = rule.plain
    if plain is None:
        yield "never written"
        return
    for name, default in plain.lost.items():
        yield f"{name} ({'no default' if default is None else default})"
    if plain.broadcasts:
        yield "broadcast axis (trailing)"
    if plain.sandwich:
        sides = "before" if plain.sandwich == Sandwich.REMOVED_BEFORE else "before and after"
        yield f"Transposes {sides} (channels-first)"


def _by_reason(reasons: Mapping[str, str]) -> list[tuple[str, str]]:
    kinds = defaultdict(list)
    for kind, reason in sorted(reasons.items()):
        kinds[reason].append(kind.lstrip("_"))
    return [(", ".join(names), reason) for reason, names in kinds.items()]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    print(tables(), end="")
