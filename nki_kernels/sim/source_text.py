"""Parsing a user's Python file, whose editor may have saved it in any encoding."""

import ast
import codecs
import io
import tokenize
from pathlib import Path

_UTF_32_MARKS = (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)
_UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def parse_file(path: str | Path) -> ast.Module:
    """The file's tree, or a `SyntaxError` with its name and a line.

    It takes what Python imports and no more, since AWS's compiler gets the same file that way.
    """
    data = Path(path).read_bytes()
    try:
        return ast.parse(data, str(path))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        fault = _encoding_fault(data)
        if fault is None and getattr(error, "lineno", None):
            raise
        line, message = fault or (1, str(error) or "nested too deeply")
        raise SyntaxError(message, (str(path), line, None, None)) from None


def _encoding_fault(data: bytes) -> tuple[int, str] | None:
    if data.startswith(_UTF_32_MARKS + _UTF_16_MARKS) or b"\0" in data[:2]:
        wide = data.startswith(_UTF_32_MARKS) or b"\0\0\0" in data[:4]
        return 1, f"Python can't read {'UTF-32' if wide else 'UTF-16'}: save the file as UTF-8"
    if b"\0" in data:
        return data.count(b"\n", 0, data.index(b"\0")) + 1, "this line holds a NUL byte: remove it"
    encoding = "utf-8"
    try:
        # Bytes that aren't ASCII would hide a declaration on the same line.
        head = io.BytesIO(data.decode("ascii", "ignore").encode())
        encoding, _ = tokenize.detect_encoding(head.readline)
        data.decode(encoding)
    except (SyntaxError, LookupError):
        return 1, "its `coding:` comment names no known encoding: drop it, and save as UTF-8"
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        return line, f"byte {data[error.start]:#x} is not {encoding}: save the file as UTF-8"
    if data.startswith(codecs.BOM_UTF8) and encoding != "utf-8":
        return 1, f"the file is marked as UTF-8 but declares {encoding}: drop the `coding:` comment"
    return None
