"""Streams a text file as UTF-8, whatever encoding it was saved in."""

import codecs
import json
import re
from collections.abc import Generator
from itertools import islice

from openetl_dagster.formats.file import File

CHUNK_BYTES = 2 << 20
ENCODING_HINT = "Set encoding, for example to windows-1252, or save the file as UTF-8."
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"\x1f\x8b": "compressed, so its name must end in .gz",
    b"\x28\xb5\x2f\xfd": "compressed, so its name must end in .zst",
    b"BZh91AY": "compressed, so its name must end in .bz2",
    b"\xfd7zXZ": "compressed, so its name must end in .xz",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"%PDF-": "a PDF document",
}
# A failed download often leaves an error or login page under the file's name.
_WEB_PAGE = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html|head|meta|table)[\s>]", re.IGNORECASE)
_CODE_PAGES = (*(f"cp{number}" for number in range(1250, 1258)), "cp932", "gb18030", "big5", "cp949")
# On a few names, chardet's confidence in two code pages differs by about this much by chance.
_NOISE = 0.01
_NON_ASCII_CELL = re.compile(rb"[A-Za-z ]{0,40}+[\x80-\xff][ @-\xff]*")
# Accented letters and punctuation in UTF-8. Windows-1252 would read these without an error, as Ã© or â€™.
_UTF8_SEQUENCE = re.compile(rb"\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]")


def utf8_chunks(file: File, encoding: str | None) -> Generator[bytes, None, None]:
    """The text without a byte-order mark. UTF-8 is passed on unchecked, since the parser can name the bad line."""
    with file.open() as stream:
        chunk, position = stream.read(CHUNK_BYTES), 0
        encoding = _declared_encoding(file, chunk, encoding)
        is_guess = encoding is None
        # ASCII shows nothing, so the first chunk with any other byte decides, however late it comes.
        while is_guess and chunk and chunk.isascii():
            yield chunk
            chunk, position = stream.read(CHUNK_BYTES), position + len(chunk)
        # The extra bytes complete a character that the chunk ends in.
        chunk += stream.read(4)
        encoding = encoding or _guess_encoding(file, chunk)
        decoder = None if encoding in ("utf-8", "utf-8-sig") else codecs.getincrementaldecoder(encoding)()
        while chunk:
            if decoder and is_guess and _UTF8_SEQUENCE.search(chunk):
                raise file.error("the file mixes Windows-1252 and UTF-8 text. Save all of it as UTF-8.")
            following = stream.read(CHUNK_BYTES)
            try:
                text = decoder.decode(chunk, final=not following).encode() if decoder else chunk
            except UnicodeError as error:
                position += getattr(error, "start", 0)
                raise file.error(f"byte {position} is not {encoding} text, or is cut short. {ENCODING_HINT}") from None
            yield text if position else text.removeprefix(codecs.BOM_UTF8)
            chunk, position = following, position + len(chunk)


def _declared_encoding(file: File, start: bytes, setting: str | None) -> str | None:
    """The encoding that a byte-order mark, the user's setting or the NUL bytes of UTF-16 give, in that order."""
    for signature, what in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise file.error(f"this is not {file.format.upper()} text: it is {what}.")
    if _WEB_PAGE.match(start):
        raise file.error(f"this is not {file.format.upper()} text: it is a web page (HTML). Export the data again.")
    # This looks only at the first four bytes, and so serves for any text.
    found = json.detect_encoding(start)
    if setting and found not in ("utf-8-sig", "utf-16", "utf-32"):
        return codecs.lookup(setting).name
    return None if found == "utf-8" else found


def _guess_encoding(file: File, chunk: bytes) -> str:
    """UTF-8 or Windows-1252. Detectors confuse the other code pages too often, so the user must name those."""
    valid = chunk.decode(errors="ignore")
    size = len(valid.encode())
    # Text that is mostly valid is UTF-8 with damaged bytes, which are then reported with their line.
    if len(chunk) - size <= size - len(valid.encode("ascii", "ignore")):
        return "utf-8"
    import chardet

    # chardet is trained on prose. Given whole rows, or one name many times, it is wrong much more often.
    sample = b" ".join(dict.fromkeys(cell[0] for cell in islice(_NON_ASCII_CELL.finditer(chunk), 5000)))
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_CODE_PAGES, compat_names=False)
    best, western = guesses[0], sample.decode("cp1252", "replace")
    # Western names often score about as high in a neighbouring code page, or are even the same letters there.
    close = [guess["encoding"] for guess in guesses if best["confidence"] - guess["confidence"] <= _NOISE]
    if "\ufffd" not in western and any(sample.decode(name or "cp1252", "replace") == western for name in close):
        return "cp1252"
    raise file.error(
        f"the text is not UTF-8, and may not be Windows-1252. Set encoding; it may be {best['encoding']}, "
        "or windows-1252 for a Western European language."
    )
