"""What is remembered about one table: its columns, its pipelines' states and their rejects."""

import uuid
from collections.abc import Mapping

import pyarrow as pa
from pydantic import Field

from openetl_dagster.adapters.documents.store import Store
from openetl_dagster.core.staging.reject_storage import from_notes, to_notes
from openetl_dagster.core.state import Stored, TableState
from openetl_dagster.types.columns import decode_schema, encode_schema


class TableMetadata(Stored):
    """Filed under the table's id, so that swapping a draft in changes rows and metadata in one step."""

    # The Arrow schema of what was written, if a pipeline made the table.
    columns: str | None = None
    keys: tuple[str, ...] = ()
    # Columns that are text, since the store's own type would change a value.
    as_text: frozenset[str] = frozenset()
    states: dict[str, str] = Field(default_factory=dict)
    # The notes that hold each pipeline's rejects.
    rejects: dict[str, list[str]] = Field(default_factory=dict)
    # Set while a history gets new versions, since a kill may then leave the earlier ones open.
    may_overlap: bool = False

    @classmethod
    def of(cls, store: Store, table: str) -> "TableMetadata":
        table_id = store.table_id(table)
        text = table_id and store.note(f"book:{table_id}")
        return cls.parse(text, f"The state of {table}") if text else cls()

    def save(self, store: Store, table: str) -> None:
        store.save_note(f"book:{store.table_id(table)}", self.model_dump_json())

    def forget(self, store: Store, successor: "TableMetadata", table_id: str | None = None) -> None:
        """Removes the notes that the successor has no use for."""
        kept = {name for names in successor.rejects.values() for name in names}
        unused = {name for names in self.rejects.values() for name in names} - kept
        for name in [*unused, *([f"book:{table_id}"] if table_id else [])]:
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

    def read_rejects(self, store: Store, pipeline: str) -> Mapping[str, str]:
        return from_notes(map(store.note, self.rejects.get(pipeline, ())))

    def with_rejects(self, store: Store, pipeline: str, rejects: Mapping[str, str]) -> "TableMetadata":
        names = []
        for note in to_notes(rejects):
            names.append(f"rejects:{uuid.uuid4().hex}")
            store.save_note(names[-1], note)
        return self.model_copy(update={"rejects": {**self.rejects, pipeline: names}})
