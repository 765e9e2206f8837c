"""What a document target stores about one table: its columns, and the states and rejects of its pipelines."""

import uuid
from collections.abc import Mapping

import pyarrow as pa
from pydantic import Field

from openetl_dagster.adapters.documents.store import DocumentReader, DocumentWriter
from openetl_dagster.core.staging.reject_storage import from_notes, to_notes
from openetl_dagster.core.state import Stored, TableState
from openetl_dagster.types.columns import decode_schema, encode_schema


def metadata_note(table_id: str | None) -> str:
    return f"book:{table_id}"


class TableMetadata(Stored):
    """Stored under the table's id, so that swapping in a staging table changes rows and metadata in one step."""

    # The Arrow schema of what was written, if a pipeline made the table.
    columns: str | None = None
    keys: tuple[str, ...] = ()
    # The columns that are stored as text, since the store's own type would change a value.
    as_text: frozenset[str] = frozenset()
    states: dict[str, str] = Field(default_factory=dict)
    # The notes that hold each pipeline's rejects.
    rejects: dict[str, list[str]] = Field(default_factory=dict)
    # True while a history gets new versions. A killed run may then have left the earlier versions open.
    may_overlap: bool = False

    @classmethod
    def of(cls, store: DocumentReader, table: str) -> "TableMetadata":
        table_id = store.table_id(table)
        text = table_id and store.note(metadata_note(table_id))
        return cls.parse(text, f"The state of {table}") if text else cls()

    def save(self, store: DocumentWriter, table: str) -> None:
        store.save_note(metadata_note(store.table_id(table)), self.model_dump_json())

    def forget(self, store: DocumentWriter, successor: "TableMetadata", table_id: str | None = None) -> None:
        """Removes the notes that the new metadata does not use. `table_id` is that of a table that was replaced."""
        kept = {name for names in successor.rejects.values() for name in names}
        unused = {name for names in self.rejects.values() for name in names} - kept
        for name in [*unused, *([metadata_note(table_id)] if table_id else [])]:
            store.save_note(name, None)

    @property
    def written(self) -> pa.Schema | None:
        return decode_schema(self.columns) if self.columns else None

    def with_columns(self, schema: pa.Schema | None, keys: tuple[str, ...], as_text: frozenset[str]) -> "TableMetadata":
        columns = None if schema is None else encode_schema(schema)
        return self.model_copy(update={"columns": columns, "keys": keys, "as_text": as_text})

    def table_states(self) -> dict[str, TableState]:
        return {name: TableState.parse(text, f'The state of "{name}"') for name, text in self.states.items()}

    def with_states(self, states: Mapping[str, TableState]) -> "TableMetadata":
        return self.model_copy(update={"states": {name: state.model_dump_json() for name, state in states.items()}})

    def read_rejects(self, store: DocumentReader, pipeline: str) -> Mapping[str, str]:
        return from_notes(map(store.note, self.rejects.get(pipeline, ())))

    def with_rejects(self, store: DocumentWriter, pipeline: str, rejects: Mapping[str, str]) -> "TableMetadata":
        names = []
        for note in to_notes(rejects):
            names.append(f"rejects:{uuid.uuid4().hex}")
            store.save_note(names[-1], note)
        return self.model_copy(update={"rejects": {**self.rejects, pipeline: names}})
