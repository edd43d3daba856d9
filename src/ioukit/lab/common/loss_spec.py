"""Parses a kind with its options, such as `n-ciou:n=5`."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from ... import IoULoss, list_kinds
from .random_shapes import get_format_options

KindsArgument = str | Iterable[str]

_SPELLINGS = {word.lower(): word for word in ("GWD", "KLD", "NWD", "IoF", "ProbIoU")} | {"wiou": "Wise-IoU", "-v": " v"}
_CONSTANTS = {"true": True, "false": False, "none": None}
_TOKEN = re.compile(r"""(?<!\w)(["'])(?:\\.|(?!\1)[^\\])*\1|.""", re.DOTALL)  # a string literal or one character


def parse_value(text: str) -> Any:
    """Return the Python literal in `text`, or else `text` itself. `True`, `False` and `None` are case-insensitive."""
    try:
        return ast.literal_eval(_ConstantNameTransformer().visit(ast.parse(text, mode="eval")))
    except (ValueError, SyntaxError, TypeError):
        return text


class _ConstantNameTransformer(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id.lower()]) if node.id.lower() in _CONSTANTS else node


class LossSpec(NamedTuple):
    """A kind and its options, independent of any format."""

    kind: str
    options: dict[str, Any]
    name: str  # its key in summaries and tables

    @classmethod
    def from_string(cls, text: str, value_parser: Callable[[str], Any] = parse_value) -> Self:
        """Return the loss that `text` gives as `KIND:NAME=VALUE:...`. `value_parser` converts each value."""
        kind, *assignments = (field.strip() for field in _split_top_level(text, ":"))
        if "=" in kind[1:] or not all("=" in assignment for assignment in assignments):
            raise ValueError(f"cannot parse the kind {text!r}; expected KIND:NAME=VALUE, as in alpha-ciou:alpha=2:n=5")
        return cls(kind.lower(), parse_options(assignments, value_parser), ":".join([kind.lower(), *assignments]))

    @property
    def title(self) -> str:
        """The display name, spelled as in the papers: `N-CIoU (n = 5)`."""
        options = ", ".join(f"{name} = {value}" for name, value in self.options.items())
        return re.sub(r"-v(?=\d)|[a-z]+", _capitalize_word, self.kind) + (f" ({options})" if options else "")

    def create_module(self, fmt: str, reduction: str) -> IoULoss:
        """Return a new `IoULoss`. Raises `ValueError` if the kind, its options and `fmt` are incompatible."""
        try:
            return IoULoss(self.kind, fmt=fmt, reduction=reduction, **get_format_options(fmt) | self.options)
        except TypeError as error:
            raise ValueError(str(error)) from None

    def supports_format(self, fmt: str) -> bool:
        """Return whether the kind and its options are valid for `fmt`."""
        try:
            self.create_module(fmt, "sum")
        except ValueError:
            return False
        return True

    def filter_formats(self, formats: Sequence[str]) -> list[str]:
        """Return the `formats` that the kind supports. Raises `ValueError` for none, or for an invalid option."""
        supported = [fmt for fmt in formats if self.kind in list_kinds(fmt)]
        self.create_module((supported or formats)[0], "sum")
        return supported


def parse_losses(kinds: KindsArgument) -> list[LossSpec]:
    """Return the distinct losses in `kinds`, an iterable of strings or one comma-separated string.

    A comma inside brackets or quotes belongs to an option's value.
    """
    texts = _split_top_level(kinds, ",") if isinstance(kinds, str) else kinds
    losses = {loss.name: loss for loss in map(LossSpec.from_string, filter(str.strip, texts))}
    if not losses:
        raise ValueError("kinds must contain at least one kind, as in ciou,n-ciou:n=5")
    return list(losses.values())


def parse_options(assignments: Sequence[str], value_parser: Callable[[str], Any] = parse_value) -> dict[str, Any]:
    """Return the values of `assignments` such as `n=5`, by lowercase name. `value_parser` converts each value."""
    if malformed := [assignment for assignment in assignments if "=" not in assignment]:
        raise ValueError(f"expected NAME=VALUE; got {malformed[0]!r}")
    items = (assignment.split("=", 1) for assignment in assignments)
    return {name.strip().lower(): value_parser(value.strip()) for name, value in items}


# The N-IoU paper's Alpha-CIoU applies the exponent to the IoU only, not to the penalty.
N_IOU_PAPER_ALPHA_CIOU = LossSpec("alpha-ciou", {"penalty_alpha": 1}, "alpha-ciou")


def _split_top_level(text: str, separator: str) -> Iterator[str]:
    """Split `text` at each `separator` that is outside brackets and string literals."""
    start = depth = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == separator and depth <= 0:
            yield text[start : token.start()]
            start = token.end()
    yield text[start:]


def _capitalize_word(match: re.Match[str]) -> str:
    word = match[0]
    if word in _SPELLINGS:
        return _SPELLINGS[word]
    return word[:-3].upper() + "IoU" if word.endswith("iou") else word.capitalize()
