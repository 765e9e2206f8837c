"""The record of which files make up a table, and the state that goes with them.

A commit first notes what it is about to do, then puts the files in place. The first file decides: after a crash,
the next run finishes a commit that got that far and forgets one that did not.
"""

import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
from pydantic import Field

from openetl_dagster.adapters.files.shelf import REJECT_NOTES, Draft, Shelf
from openetl_dagster.adapters.files.writing.errors import translated
from openetl_dagster.core.staging.reject_storage import fits_one_piece, from_notes, to_notes
from openetl_dagster.core.state import Stored, TableState
from openetl_dagster.core.target import StateStore
from openetl_dagster.types.columns import decode_schema
from openetl_dagster.types.errors import AdapterError, ErrorCode

CHECKPOINT = "checkpoint.json"


class WrittenFile(Stored):
    rows: int
    signature: str


class Manifest(Stored):
    # It is saved as version 1 unless it has `reject_notes`.
    version: int = 2
    states: dict[str, TableState] = Field(default_factory=dict)
    # By path from the folder that holds the table.
    files: dict[str, WrittenFile] = Field(default_factory=dict)
    arrow_schema: str = ""
    # By pipeline, then by id.
    rejects: dict[str, dict[str, str]] = Field(default_factory=dict)
    # By pipeline, the notes that hold its rejects where they are too large for the manifest.
    reject_notes: dict[str, list[str]] = Field(default_factory=dict)
    # How the files divide over time. Empty for one file.
    layout: str = ""
    # While a commit is under way: what it leads to, its drafts by the path that each will have, and what goes.
    upcoming: "Manifest | None" = None
    drafts: dict[str, str] = Field(default_factory=dict)
    removals: list[str] = Field(default_factory=list)

    @property
    def columns(self) -> pa.Schema:
        return decode_schema(self.arrow_schema)


class ManifestStore(StateStore):
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def load(self) -> Manifest:
        if (manifest := self._read()).upcoming is None:
            return manifest
        # A commit that is still under way is its own run's to finish.
        self._shelf.lock()
        if (manifest := self._read()).upcoming is None:
            return manifest
        if manifest.drafts and not self._shelf.has_begun(_drafts(manifest)):
            return self.save(manifest.model_copy(update={"upcoming": None, "drafts": {}, "removals": []}))
        return self._finish(manifest, is_recovery=True)

    def commit(self, current: Manifest, upcoming: Manifest, drafts: dict[str, str], removals: set[str]) -> None:
        noted = current.model_copy(update={"upcoming": upcoming, "drafts": drafts, "removals": sorted(removals)})
        self._finish(self.save(noted), is_recovery=False)

    def save_states(self, states: dict[str, TableState]) -> None:
        with translated(self._shelf.label):
            self.save(self.load().model_copy(update={"states": states}))

    def checkpoint(self, pipeline: str) -> str | None:
        path = self.parts_folder(pipeline) / CHECKPOINT
        return path.read_text("utf-8") if path.exists() else None

    def discard_stage(self, pipeline: str) -> None:
        shutil.rmtree(self.parts_folder(pipeline), ignore_errors=True)

    def parts_folder(self, pipeline: str) -> Path:
        """Where a resumable load keeps its staged rows."""
        return self._shelf.scratch / f"parts-{pipeline}"

    def rejects(self, pipeline: str) -> Mapping[str, str]:
        with translated(self._shelf.label):
            manifest = self.load()
        if names := manifest.reject_notes.get(pipeline):
            return from_notes(map(self._shelf.read_note, names))
        return manifest.rejects.get(pipeline, {})

    def with_rejects(self, manifest: Manifest, pipeline: str, rejects: Mapping[str, str] | None) -> Manifest:
        """Any notes are written at once, and count when the result is saved. None leaves the rejects as they are."""
        if rejects is None:
            return manifest
        is_small, names = fits_one_piece(rejects), []
        for note in () if is_small else to_notes(rejects):
            names.append(REJECT_NOTES + uuid.uuid4().hex)
            self._shelf.write_note(names[-1], note)
        inline = manifest.rejects | {pipeline: dict(rejects) if is_small else {}}
        notes = manifest.reject_notes | ({pipeline: names} if names or pipeline in manifest.reject_notes else {})
        return manifest.model_copy(update={"rejects": inline, "reject_notes": notes})

    def discard_unused_notes(self, manifest: Manifest) -> None:
        used = {name for names in manifest.reject_notes.values() for name in names}
        for name in set(self._shelf.notes()) - used:
            self._shelf.remove(f"{self._shelf.naming.hidden}/{name}")

    def save(self, manifest: Manifest) -> Manifest:
        manifest = manifest.model_copy(update={"version": 2 if (manifest.upcoming or manifest).reject_notes else 1})
        self._shelf.write_manifest(manifest.model_dump_json().encode())
        return manifest

    def _read(self) -> Manifest:
        content = self._shelf.read_manifest()
        return Manifest() if content is None else Manifest.parse(content, f"The manifest of {self._shelf.label}")

    def _finish(self, manifest: Manifest, *, is_recovery: bool) -> Manifest:
        assert manifest.upcoming is not None
        files = dict(manifest.upcoming.files)
        signatures = self._shelf.place(_drafts(manifest), manifest.removals)
        for name in manifest.drafts:
            if signature := signatures.get(name):
                files[name] = files[name].model_copy(update={"signature": signature})
            elif not is_recovery:
                message = f"Something else discarded the new {name} of {self._shelf.label}. Run again."
                raise AdapterError(message, ErrorCode.UPLOAD_FAILED)
            # Otherwise the table lacks a file, which makes the next sync read all rows.
        return self.save(manifest.upcoming.model_copy(update={"files": files}))


def _drafts(manifest: Manifest) -> dict[str, Draft]:
    assert manifest.upcoming is not None
    return {name: Draft(id_, manifest.upcoming.files[name].signature) for name, id_ in manifest.drafts.items()}
