"""Read the plain dialect: recover each Glow node from what the writer left, then apply its rule."""

from tensorferry.formats.glow.dialects.plain.reader import translate_plain

__all__ = ["translate_plain"]
