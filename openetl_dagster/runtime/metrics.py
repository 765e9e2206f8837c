"""The counts of one sync."""

from dataclasses import dataclass, fields


@dataclass
class Metrics:
    extracted_count: int = 0
    transformed_count: int = 0
    loaded_count: int = 0
    deleted_count: int = 0
    resumed_count: int = 0
    error_count: int = 0
    duration_ms: int = 0
    bytes_processed: int = 0

    def to_json(self) -> dict[str, int]:
        rate = round(self.extracted_count * 1000 / max(self.duration_ms, 1))
        return {field.name: getattr(self, field.name) for field in fields(self)} | {"avg_records_per_second": rate}
