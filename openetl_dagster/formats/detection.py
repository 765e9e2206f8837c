"""What a file holds, as far as its name or its first bytes tell."""

import re
from pathlib import PurePosixPath

from openetl_dagster.formats.file import File, Kind
from openetl_dagster.formats.options import ARCHIVES, EXTENSIONS, extension_of

KINDS: dict[str, Kind] = {
    **EXTENSIONS,
    **dict.fromkeys((".tab", ".psv"), "csv"),
    **dict.fromkeys((".rss", ".atom"), "xml"),
    **dict.fromkeys((".xlsm", ".xls", ".ods"), "excel"),
    **dict.fromkeys(ARCHIVES, "archive"),
}
# Data in these formats cannot be read here.
_OTHER_DATA = re.compile(r"\.(avro|orc|arrows?|feather|ipc|xlsb|dbf|sav|dta|sas7bdat|7z|rar|lz4|lzo|snappy|br|gpg|pgp)")
# Documents, pictures, code, checksums, markers, and copies that are unfinished or kept as a backup.
_NOT_DATA = re.compile(
    r"\.(md|rst|pdf|docx?|pptx?|html?|png|jpe?g|gif|svg|py|ipynb|r|sh|sql|ya?ml|toml|ini|xsd|xslt?|dtd|log"
    r"|css|js|rtf|crc|md5|sha\d*|sig|done|ok|ready|ctl|trg|metadata|lock"
    r"|tmp|temp|part|partial|filepart|crdownload|bak|old|orig|swp)"
)
_NOTES = re.compile(r"readme|licen[cs]e|notice|changelog|thumbs|sha\d*sums|md5sums", re.IGNORECASE)
# How Parquet, Avro, ORC, Arrow, gzip, Zstandard and UTF-16 text start.
_SIGNATURES = (b"PAR1", b"Obj\x01", b"ORC", b"ARROW1", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xff\xfe", b"\xfe\xff")
_SAYS_NOTHING = re.compile(r"|\.(txt|dat|data|\d+)")
_SAMPLE_BYTES = 4096


def is_note(name: str) -> bool:
    return bool(_NOTES.fullmatch(name.partition(".")[0]))


def looks_like_data(file: File) -> bool:
    """Whether a file with an unknown extension starts like a data format, or has lines with delimiters."""
    name = PurePosixPath(file.name).name
    # Redshift lists the files of an export in a file whose name ends in "manifest".
    if not file.size or is_note(name) or name.endswith("manifest") or _NOT_DATA.fullmatch(extension_of(name)):
        return False
    if _OTHER_DATA.fullmatch(extension_of(name)) or any(one in KINDS for one in PurePosixPath(name.lower()).suffixes):
        return True
    with file.open() as stream:
        start = stream.read(_SAMPLE_BYTES).lstrip()
    if start.startswith((*_SIGNATURES, b'{"', b"[{", b"<?xml")):
        return True
    if b"\0" in start:
        # Other binary files, such as videos and databases, have an extension of their own.
        return bool(_SAYS_NOTHING.fullmatch(extension_of(name)))
    lines = [line for line in start.splitlines() if line.strip()][:10]
    # In prose, a space follows each comma.
    delimiters = (rb",\S", rb";\S", rb"\S\t", rb"\|")
    return any(sum(bool(re.search(one, line)) for line in lines) > max(len(lines) // 2, 1) for one in delimiters)
