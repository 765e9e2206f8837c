"""What a comparison found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

WRONG = ("missing", "extra", "changed")
EXEMPT = ("pending", "rejected", "kept")


@dataclass(frozen=True)
class Report:
    exists: bool = True
    # Rows that are "equal", or one of WRONG or EXEMPT.
    counts: Counter[str] = field(default_factory=Counter)
    # The first few of each kind of wrong row, as the target holds their keys. Rows with no key are only counted.
    keys: dict[str, list[dict[str, str | None]]] = field(default_factory=dict)
    changed_columns: list[str] = field(default_factory=list)
    before_repair: "Report | None" = None

    @property
    def wrong(self) -> int:
        return sum(self.counts[kind] for kind in WRONG)

    @property
    def ok(self) -> bool:
        return self.exists and not self.wrong

    def summary(self) -> str:
        counts = [f"{self.counts[kind]:,} {kind}" for kind in ("equal", *WRONG, *EXEMPT) if self.counts[kind]]
        columns = f" Changed columns: {', '.join(self.changed_columns)}." if self.changed_columns else ""
        advice = " `openetl verify` shows the keys, and `--repair` rewrites them." if self.wrong else ""
        return f"Rows: {', '.join(counts) or 'none'}.{columns}{advice}"

    def to_json(self) -> dict[str, Any]:
        """After a repair, the keys and columns are those that it set out to mend."""
        found = self.before_repair or self
        return {
            "ok": self.ok,
            **{f"{kind}_count": self.counts[kind] for kind in ("equal", *WRONG, *EXEMPT)},
            "repaired_count": max(found.wrong - self.wrong, 0),
            **{f"{kind}_keys": found.keys.get(kind, []) for kind in WRONG},
            "changed_columns": found.changed_columns,
        }
