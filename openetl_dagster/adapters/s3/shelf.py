"""A table's place in a bucket. A draft is a multipart upload that lacks only its last request."""

import hashlib
import os
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import orjson

from openetl_dagster.adapters.files.shelf import MANIFEST, REJECT_NOTES, Draft, Shelf
from openetl_dagster.adapters.files.writing.errors import translated
from openetl_dagster.adapters.s3.bucket import Bucket, answered
from openetl_dagster.adapters.s3.lease import Lease, lost
from openetl_dagster.adapters.s3.objects import Objects
from openetl_dagster.formats.file import File
from openetl_dagster.formats.options import Format
from openetl_dagster.runtime.locks import wait_for
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.runtime.threads import map_ahead
from openetl_dagster.types.errors import AdapterError, invalid_config

PART_BYTES = 8 << 20
_MOST_PARTS = 10_000
_PARALLEL_PARTS, _PARALLEL_OBJECTS = 4, 8
# Object metadata. An ETag is known only once the file is in place, and changes when the bucket is copied.
_MARK = "openetl-file"


class S3Shelf(Shelf):
    """A signature is the file's mark and then, once it is placed, its ETag."""

    def __init__(self, bucket: Bucket, key: PurePosixPath, directory: Path, resources: ExitStack) -> None:
        scratch = _scratch_root(directory) / hashlib.sha256(bucket.identity(key).encode()).hexdigest()[:16]
        super().__init__(key, bucket.url(key), scratch)
        self._bucket, self._objects, self._root = bucket, Objects(bucket), str(key).removesuffix(key.name)
        self._manifest_key = f"{self._root}{self.naming.hidden}/{MANIFEST}"
        self.lease = Lease(bucket, f"{self._root}{self.naming.hidden}/lock.json", scratch, resources)
        # The content and ETag that were last seen under the lease. A write holds only against these.
        self._manifest: tuple[bytes | None, str | None] | None = None

    def files(self, format: Format) -> dict[str, File]:
        whole = self._bucket.entry(str(self.path))
        entries = chain([whole] if whole else [], self._bucket.entries(f"{self._root}{self.naming.folder}/"))
        named = ((entry.key.removeprefix(self._root), entry) for entry in entries)
        return {name: self._objects.file(entry, format) for name, entry in named if self.naming.covers(name)}

    def is_intact(self, file: File, signature: str) -> bool:
        mark, _, etag = signature.partition(" ")
        return file.version == etag or self._signature(file.path, mark) is not None

    def read_manifest(self) -> bytes | None:
        if self._manifest:
            return self._manifest[0]
        found = self._bucket.find("get_object", self._manifest_key)
        manifest = (found["Body"], found["ETag"]) if found else (None, None)
        if self.lease.is_held:
            self._manifest = manifest
        return manifest[0]

    def write_manifest(self, content: bytes) -> None:
        self.lock()
        self.read_manifest()
        assert self._manifest is not None
        self.lease.renew()
        if not (etag := self._bucket.swap(self._manifest_key, content, self._manifest[1])):
            raise lost(self.label)
        self._manifest = content, etag

    def notes(self) -> list[str]:
        return [PurePosixPath(entry.key).name for entry in self._bucket.entries(self._note_key(REJECT_NOTES))]

    def read_note(self, name: str) -> str | None:
        found = self._bucket.find("get_object", self._note_key(name))
        return found["Body"].decode() if found else None

    def write_note(self, name: str, text: str) -> None:
        self._bucket.call("put_object", Key=self._note_key(name), Body=text.encode())

    def _note_key(self, name: str) -> str:
        return f"{self._root}{self.naming.hidden}/{name}"

    def draft(self, name: str, written: Path) -> Draft:
        key, mark, size = self._root + name, uuid.uuid4().hex, written.stat().st_size
        upload = self._bucket.call("create_multipart_upload", Key=key, Metadata={_MARK: mark})["UploadId"]
        part_bytes = max(PART_BYTES, -(-size // _MOST_PARTS))

        def send(index: int) -> str:
            with written.open("rb") as file:
                file.seek(index * part_bytes)
                part: dict[str, Any] = {"PartNumber": index + 1, "Body": file.read(part_bytes)}
            return str(self._bucket.call("upload_part", Key=key, UploadId=upload, **part)["ETag"])

        etags = list(map_ahead(send, range(-(-size // part_bytes) or 1), _PARALLEL_PARTS))
        written.unlink()
        return Draft(orjson.dumps([upload, *etags]).decode(), mark)

    def place(self, drafts: Mapping[str, Draft], removals: Sequence[str]) -> dict[str, str | None]:
        def signature(name: str) -> str | None:
            return self._signature(self._root + name, drafts[name].signature)

        def complete(name: str) -> bool:
            upload, *etags = orjson.loads(drafts[name].id)
            parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
            return self._end("complete_multipart_upload", self._root + name, upload, MultipartUpload={"Parts": parts})

        signatures = dict(zip(drafts, map_ahead(signature, drafts, _PARALLEL_OBJECTS), strict=True))
        waiting = [name for name, found in signatures.items() if not found]
        # The first object decides whether the commit counts, so it goes alone.
        first = next(iter(drafts), None)
        if first in waiting and not (complete(first) or signature(first)):
            return signatures
        list(map_ahead(complete, [name for name in waiting if name != first], _PARALLEL_OBJECTS))
        list(map_ahead(self.remove, removals, _PARALLEL_OBJECTS))
        return signatures | dict(zip(waiting, map_ahead(signature, waiting, _PARALLEL_OBJECTS), strict=True))

    def has_begun(self, drafts: Mapping[str, Draft]) -> bool:
        name, draft = next(iter(drafts.items()))
        key = self._root + name
        if not self._signature(key, draft.signature):
            # Its run may only be stalled, and must not complete it later.
            self._end("abort_multipart_upload", key, orjson.loads(draft.id)[0])
        return self._signature(key, draft.signature) is not None

    def remove(self, name: str) -> None:
        self.lease.renew()
        self._bucket.call("delete_object", Key=self._root + name)

    def lock(self) -> None:
        wait_for(lambda: self.lease.is_held or self.lease.try_acquire(), self.label, Observer())

    def discard_drafts(self) -> None:
        for prefix in (str(self.path), f"{self._root}{self.naming.folder}/"):
            for upload in list(self._bucket.pages("list_multipart_uploads", "Uploads", prefix)):
                if self.naming.covers(upload["Key"].removeprefix(self._root)):
                    # Without the lease, the upload could be another run's.
                    self.lease.renew()
                    self._end("abort_multipart_upload", upload["Key"], upload["UploadId"])

    def _signature(self, key: str, mark: str) -> str | None:
        head = self._bucket.find("head_object", key)
        if head and mark in (value for name, value in head["Metadata"].items() if name.lower() == _MARK):
            return " ".join((mark, head["ETag"].strip('"')))
        return None

    def _end(self, operation: str, key: str, upload: str, **parameters: Any) -> bool:
        """False if there is no such upload."""
        try:
            self._bucket.call(operation, Key=key, UploadId=upload, **parameters)
        except AdapterError as error:
            if not answered(error, "NoSuchUpload"):
                raise
            return False
        return True


def _scratch_root(project: Path) -> Path:
    """In the project, unless that is read-only. It is the same for each run, so that a long load can resume."""
    folder = project / ".openetl" / "s3"
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return folder
    user = os.getuid() if os.name == "posix" else 0
    folder = Path(tempfile.gettempdir(), f"openetl-s3-{user}")
    with translated(str(folder)):
        folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != user:
        raise invalid_config(f"{folder} belongs to another user, so rows cannot wait there. Remove it, or set TMPDIR.")
    return folder / hashlib.sha256(os.fsencode(project.resolve())).hexdigest()[:16]
