"""All that a source or a target of your own imports. See docs/writing-adapters.md.

An adapter's declaration imports `openetl_dagster.core.adapter` instead, which loads neither Arrow nor DuckDB.
"""

from openetl_dagster.adapters.databases.source import SqlSource
from openetl_dagster.adapters.databases.target import SqlTarget
from openetl_dagster.adapters.strategies.tables import TableSource
from openetl_dagster.core.load import Append, Load, Merge, Replace
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import AllRows, ChangedRows, Extract, NoChanges, ReadRequest, Source, TableSchema
from openetl_dagster.core.staging.evolution import plan_columns
from openetl_dagster.core.staging.local import LocalStage
from openetl_dagster.core.state import TableState
from openetl_dagster.core.target import Outcome, Stage, StateStore, TableStatus, TableWrite, Target
from openetl_dagster.sql.commit import DdlThenDml, Transactional
from openetl_dagster.sql.local_merge import LocalMerge
from openetl_dagster.sql.reader import SqlReader
from openetl_dagster.types.casting import cast_exact, conform
from openetl_dagster.types.columns import family
from openetl_dagster.types.errors import AdapterError, BadValueError, ErrorCode
from openetl_dagster.types.text import to_text

__all__ = [
    "AdapterError", "AllRows", "Append", "BadValueError", "ChangedRows", "DdlThenDml", "ErrorCode", "Extract", "Load",
    "LocalMerge", "LocalStage", "Merge", "NoChanges", "Outcome", "Query", "ReadRequest", "Replace", "Source",
    "SqlReader", "SqlSource", "SqlTarget", "Stage", "StateStore", "TableSchema", "TableSource", "TableState",
    "TableStatus", "TableWrite", "Target", "Transactional", "cast_exact", "conform", "family", "plan_columns",
    "to_text",
]  # fmt: skip
