"""A file's bytes as text, whichever system saved it."""

import codecs
from pathlib import Path

from inferfleet.errors import Failure

# What a file holds, by its first bytes, and how to get text out of it.
_NOT_TEXT = {
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"PK\x03\x04": "a workbook, a document or a zip archive. Export or unpack it as UTF-8 text",
    b"PAR1\x15": "Parquet. Export it as JSON Lines",
    b"{\\rtf1": "rich text. Save it as plain text",
    b"version https://git-lfs.": "a pointer of Git LFS. Fetch its content with git lfs pull",
}


def encoding_of(raw: bytes) -> str:
    is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-16" if is_wide else "utf-8-sig"


def decode(raw: bytes, path: Path, is_cut: bool = False) -> str:
    """Bytes that are cut from a longer file may end inside a character."""
    for start, what in _NOT_TEXT.items():
        if raw.startswith(start):
            raise Failure(f"{path}: this file is {what}.")
    try:
        text = codecs.getincrementaldecoder(encoding_of(raw))().decode(raw, final=not is_cut)
    except UnicodeDecodeError as error:
        line = line_at(error.object[: error.start].decode(error.encoding, "replace"))
        raise Failure(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        line = line_at(text, text.index("\0"))
        raise Failure(f"{path}:{line}: this holds a NUL, so it is not text. Save it as UTF-8.")
    return text


def save_text(path: Path, text: str) -> bool:
    """Whole or not at all, as others may be reading. Returns whether the file has changed."""
    partial = path.parent / f".{path.name}.new"
    try:
        if path.exists() and path.read_text(encoding="utf-8", errors="replace") == text:
            return False
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}.") from None
    return True


def tidy(text: str) -> str:
    """Lines end in \\n, and lose the byte-order marks and the Ctrl-Z that joining files leaves."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff")


def line_at(text: str, position: int | None = None) -> int:
    return tidy(text[:position]).count("\n") + 1
