"""A file's bytes as UTF-8."""

import codecs
import re
from collections.abc import Generator

from openetl_dagster.formats.file import File

CHUNK_BYTES = 2 << 20
ENCODING_HINT = "Set encoding, for example to windows-1252, or save the file as UTF-8."

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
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
# A download that failed often leaves an error or login page under the file's name.
WEB_PAGE = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html|head|meta|table)[\s>]", re.IGNORECASE)
_WESTERN = "cp1252"
_RIVALS = ("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp932", "gb18030", "big5", "cp949")
# On a few names, the detector's confidence in two code pages differs by about this much by chance.
_NOISE = 0.015
# Accented letters and punctuation in UTF-8, which no Western text in Windows-1252 resembles.
_UTF8_SIGNS = re.compile(rb"\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]")
_FOREIGN_WORDS = re.compile(rb"[A-Za-z]{0,20}[\x80-\xff][A-Za-z\x80-\xff]*")


def utf8_chunks(file: File, encoding: str | None) -> Generator[bytes, None, None]:
    """Without a byte-order mark. Text that is taken to be UTF-8 already is checked later, when it is parsed."""
    chunks = _transcoded(file, encoding)
    yield next(chunks, b"").removeprefix(codecs.BOM_UTF8)
    yield from chunks


def _transcoded(file: File, encoding: str | None) -> Generator[bytes, None, None]:
    with file.reading(), file.filesystem.open_input_stream(file.path, compression=file.compression) as stream:
        chunk, position, decoder, is_guess = stream.read(CHUNK_BYTES), 0, None, False
        encoding = _opening_encoding(file, chunk, encoding)
        while chunk:
            # The first letter outside ASCII decides, however late it comes.
            if encoding is None and not chunk.isascii():
                chunk += (more := stream.read(4))
                encoding, is_guess = _guess(file, chunk, is_last=len(more) < 4), True
            if decoder is None and encoding not in (None, "utf-8"):
                decoder = codecs.getincrementaldecoder(encoding)()
            if decoder and is_guess and _UTF8_SIGNS.search(chunk):
                raise file.error("the file mixes Windows-1252 and UTF-8 text. Save all of it as UTF-8.")
            following = stream.read(CHUNK_BYTES)
            try:
                text = decoder.decode(chunk, final=not following).encode() if decoder else chunk
            except UnicodeError as error:
                place = position + getattr(error, "start", 0)
                raise file.error(f"byte {place} is not {encoding} text, or is cut short. {ENCODING_HINT}") from None
            yield text
            chunk, position = following, position + len(chunk)


def _opening_encoding(file: File, start: bytes, stated: str | None) -> str | None:
    for signature, what in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise file.error(f"this is not {file.format.upper()} text: it is {what}.")
    if WEB_PAGE.match(start):
        raise file.error(f"this is not {file.format.upper()} text: it is a web page (HTML). Export the data again.")
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    # UTF-16 without a mark has a NUL beside each ASCII character.
    if stated is None and start[:2].count(0) == 1:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return codecs.lookup(stated).name if stated else None


def _guess(file: File, chunk: bytes, is_last: bool) -> str:
    """UTF-8 or Windows-1252. Other code pages are too much alike to choose between, so the user must."""
    if _UTF8_SIGNS.search(chunk) or _decoded(chunk, "utf-8", is_last) is not None:
        return "utf-8"
    import chardet

    words = b" ".join(_FOREIGN_WORDS.findall(chunk)[:5000])
    guesses = chardet.detect_all(words, ignore_threshold=True, include_encodings=(_WESTERN, *_RIVALS))
    confidence = {codecs.lookup(guess["encoding"] or _WESTERN).name: guess["confidence"] for guess in guesses}
    best, western = max(confidence, key=confidence.__getitem__), _decoded(words, _WESTERN)
    is_close = confidence[best] - confidence.get(_WESTERN, 0) <= _NOISE
    if western is not None and (is_close or western == _decoded(words, best)):
        return _WESTERN
    raise file.error(f"the text is not UTF-8, and does not look like Windows-1252. Set encoding; it may be {best}.")


def _decoded(data: bytes, encoding: str, is_last: bool = True) -> str | None:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(data, final=is_last)
    except UnicodeDecodeError:
        return None
