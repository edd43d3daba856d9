"""Random mutations of a file's content, for fuzzing."""

import json
import random
import re
from typing import Any

_TOKENS = [
    *(b"", b"0", b"-1", b"-0", b"1e20", b"-1e20", b"1e-320", b"1e999", b"nan", b"NaN", b"inf", b"-Infinity", b"1_0"),
    *(b"0x10", b"1,5", b"null", b"true", b"[]", b"{}", b'"', b"'", b"#", b"\\", b"\0", b"\r", b"\n", b"\t", b";", b","),
    *(b"\xff", b"\xef\xbb\xbf", b"\x1b[2J", b'"\\ud800"', "\N{ARABIC-INDIC DIGIT THREE}\u2028\u732b".encode()),
    *(b"9" * 400, b"9" * 200_000 + b"x", b" " * 200_000, b"[" * 900 + b"]" * 900, b"[" * 200_000),
]
_VALUES = [None, True, 0, -1, 0.5, 1e20, -1e20, 1e-320, 2**64, 10**400, "", "0", "a\0", "\ud800", [], {}, [[]], [0] * 5]


def mutate_content(content: bytes, is_json: bool) -> bytes:
    """Return `content` with one to three spans replaced or, usually if `is_json`, with one JSON value changed."""
    if is_json and random.random() < 0.6:  # valid JSON reaches the checks behind the parser
        return json.dumps(_mutate_json(json.loads(content))).encode()
    for _ in range(random.randint(1, 3)):
        token_span = random.choice([match.span() for match in re.finditer(rb"[\w.+-]+", content)] or [(0, 0)])
        arbitrary_span = sorted(random.choices(range(len(content) + 1), k=2))
        start, stop = random.choice([token_span] * 3 + [arbitrary_span])
        original, token = content[start:stop], random.choice(_TOKENS)
        replacements = [token] * 3 + [original + random.choice(_TOKENS), original * 2, random.randbytes(2)]
        content = content[:start] + random.choice(replacements) + content[stop:]
    return content


def _mutate_json(value: Any) -> Any:
    """Return `value` with one member, at any depth, replaced, deleted or duplicated."""
    if not isinstance(value, list | dict) or not value or random.random() < 0.05:
        return random.choice(_VALUES)
    key, action = random.choice(list(value) if isinstance(value, dict) else range(len(value))), random.random()
    if action < 0.1:
        del value[key]
    elif action < 0.2 and isinstance(value, list):
        value.append(value[key])
    else:
        value[key] = _mutate_json(value[key])
    return value
