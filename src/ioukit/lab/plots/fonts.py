"""Makes arbitrary class names legible in a plot."""

from collections.abc import Container
from contextlib import suppress

import matplotlib
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

_MAX_LABEL_LENGTH = 28


def find_font_families(text: str) -> tuple[list[str], set[str]]:
    """Return the configured font families plus those that `text` needs, and the characters that all fonts lack."""
    families, missing_characters = list(matplotlib.rcParams["font.family"]), set(filter(str.isprintable, text))
    # Last Resort has a placeholder for every character, and the others have symbols at the codes of letters.
    installed = sorted({x.name for x in fontManager.ttflist if not x.name.startswith(("Last Resort", "cm", "STIX"))})
    for family in *families, *installed:
        with suppress(OSError, RuntimeError, ValueError):
            if missing_characters:
                codes = get_font(findfont(FontProperties(family=[family]), fallback_to_default=False)).get_charmap()
                if found := {character for character in missing_characters if ord(character) in codes}:
                    families, missing_characters = [*dict.fromkeys([*families, family])], missing_characters - found
    return families, missing_characters


def format_label(name: str, missing_characters: Container[str]) -> str:
    """Return `name` with escapes for control characters and `missing_characters`, shortened in the middle if long."""
    text = "".join(x if x.isprintable() and x not in missing_characters else ascii(x)[1:-1] for x in name)
    half = _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[1 - half :]}"
