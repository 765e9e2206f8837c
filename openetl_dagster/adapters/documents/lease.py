"""A table's lease, stored as the note `lock:<table>`."""

import tempfile
from pathlib import Path

from openetl_dagster.adapters.documents.store import DocumentWriter
from openetl_dagster.core.state import Stored
from openetl_dagster.runtime.lease import Lease, LeaseRecord
from openetl_dagster.types.errors import ErrorCode


class _Holder(Stored):
    token: str
    # Counts the renewals, so that each one changes the note.
    beat: int = 0


class DocumentLease(Lease):
    renewals_per_expiry = 12
    lost_code = ErrorCode.TIMEOUT

    def __init__(self, store: DocumentWriter, table: str) -> None:
        super().__init__(table, Path(tempfile.gettempdir()))
        self._store, self._name = store, f"lock:{table}"

    def read(self) -> LeaseRecord:
        text = self._store.note(self._name)
        return LeaseRecord(self._parse(text).token if text else "", text)

    def swap(self, old: LeaseRecord, holder: str) -> LeaseRecord | None:
        beat = self._parse(old.revision).beat + 1 if old.revision and old.holder == holder else 0
        text = _Holder(token=holder, beat=beat).model_dump_json() if holder else None
        return LeaseRecord(holder, text) if self._store.swap_note(self._name, old.revision, text) else None

    def _parse(self, text: str) -> _Holder:
        return _Holder.parse(text, f"The lock of {self.label}")
