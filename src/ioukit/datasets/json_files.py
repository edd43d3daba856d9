"""Decodes a JSON file into typed objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from .files import check_size, read_bytes

_MAX_FILE_MEBIBYTES = 16_384
_CHUNK_BYTES = 2**16  # its decoded objects fit in the CPU's cache
_SEPARATOR_PATTERN = re.compile(rb"}\s*,\s*{")
# Matching strings too leaves their content unchanged.
_STRING_OR_NONFINITE_PATTERN = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity')


class JsonTypeError(ValueError):
    """The JSON `value` at `location`, a list of keys and indices, does not have the expected type."""

    def __init__(self, cause: str, location: list[str | int], document: Any) -> None:
        super().__init__(cause)
        self.location, self._document = location, document

    def format_value(self, depth: int) -> str:
        """Return the truncated JSON of the value at the first `depth` items of `location`."""
        value = self._document
        for key in self.location[:depth]:
            value = value[key]
        return f"{json.dumps(value):.80}"


def read_json(path: Path, expected_type: Any) -> Any:
    """Return the content of `path` as `expected_type`. `NaN` and `Infinity`, which Python writes, are read as null.

    Raises `JsonTypeError` for a value of another type, and `ValueError` if the file is not JSON.
    """
    content = read_bytes(path, _MAX_FILE_MEBIBYTES)
    try:
        text = content.decode(json.detect_encoding(content))
        del content  # the decoded objects need the memory
        return _decode_text(text, expected_type)
    except JsonTypeError:
        raise
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply for JSON annotations") from None


def iterate_list_chunks[T](path: Path, item_type: type[T]) -> Iterator[list[T]]:
    """Yield the objects in the UTF-8 JSON list in `path`, several at a time, so that their memory is reused.

    Raises `ValueError` for any other content, or if a chunk ends inside an object, which makes it invalid JSON.
    """
    check_size(path, _MAX_FILE_MEBIBYTES)
    decoder, prefix = msgspec.json.Decoder(list[item_type]), b""  # type: ignore[valid-type]
    with path.open("rb") as file:
        while block := file.read(_CHUNK_BYTES):
            if separator := _SEPARATOR_PATTERN.search(block, max(len(block) - 1024, 0)):
                yield decoder.decode(b"".join([prefix, block[: separator.start()], b"}]"]))
                prefix = b"[{" + block[separator.end() :]
            elif len(prefix := prefix + block) > 64 * _CHUNK_BYTES:
                raise ValueError(f"{path} is not a list of small objects")
    yield decoder.decode(prefix)


def _decode_text(text: str, expected_type: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=expected_type)
    except msgspec.ValidationError as error:
        document = json.loads(text)
        cause, _, path = str(error).partition(" - at ")
        location = [key or int(index) for key, index in re.findall(r"\.(\w+)|\[(\d+)]", path)]
        raise JsonTypeError(cause, location, document) from None
    except msgspec.DecodeError as error:
        standard_text = _STRING_OR_NONFINITE_PATTERN.sub(lambda match: match[1] or "null", text)
        if standard_text != text:
            return _decode_text(standard_text, expected_type)
        offset = re.search(r"\(byte (\d+)\)", str(error))
        line_number = text.encode()[: int(offset[1]) if offset else None].count(b"\n") + 1
        raise ValueError(f"{str(error).removeprefix('JSON is malformed: ')}, in line {line_number}") from None
