"""What a pipeline remembers about one target table. It is stored with the table and commits with its rows."""

from typing import Self

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError

from openetl_dagster.core.errors import AdapterError, ErrorCode

STATE_VERSION = 1
# Tables, columns and files that start like this are ours.
BOOKKEEPING = "_openetl_"


class Stored(BaseModel):
    """A JSON document with a format version."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    version: int = STATE_VERSION

    @classmethod
    def parse(cls, text: str | bytes, what: str) -> Self:
        try:
            data = orjson.loads(text)
            if data["version"] > cls.model_fields["version"].default:
                raise AdapterError(
                    f"{what} was written by a newer release (format {data['version']}). Upgrade openetl-dagster.",
                    ErrorCode.INVALID_CONFIG,
                )
            return cls.model_validate(data)
        except (orjson.JSONDecodeError, ValidationError, KeyError, TypeError):
            raise AdapterError(f"{what} is damaged. Restore or delete it.", ErrorCode.VALIDATION_FAILED) from None


class TableState(Stored):
    pipeline: str
    # Whether a pipeline made the table, which lets it be emptied without an explicit mode.
    created: bool
    shared: bool = False
    # Tells a retry that the commit whose answer it lost went through.
    load_id: str = ""
    loaded_at: str = ""
