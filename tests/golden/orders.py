"""What happens to the recorded table `orders` after the upgrade, and what a target must then hold."""

import hmac
import os

from tests.golden import folder

# Row 1 changes without a new stamp, so the target shows whether it was read again.
CHANGES = """
UPDATE orders SET name = 'unseen' WHERE id = 1;
UPDATE orders SET name = 'bob', updated_at = '2026-01-06 12:00:00' WHERE id = 2;
INSERT INTO orders VALUES (6, 'flo', 'flo@example.com', 60, '2026-01-07 12:00:00');
"""
SYNCED = [(1, "ADA"), (2, "BOB"), (3, "CY"), (4, "DI"), (5, "ED"), (6, "FLO")]
# Rows 2 and 6, and row 5, which is at the watermark.
READ_AGAIN = 3
NUMBERS = [(number, "NEW") for number in range(1, 101)]


def change(workspace):
    folder.sqlite(workspace / "source.db", CHANGES)


def hashed(name):
    return hmac.new(os.environ["MASK_KEY"].encode(), f"{name}@example.com".encode(), "sha256").hexdigest()


def warehouse(table="t"):
    return {"adapter_id": "sqlite", "config": {"path": "warehouse.db", "table": table}}


def counts(outcome, name):
    """One count of a run, by pipeline."""
    return {asset["key"].split("/")[0]: asset[name] for asset in outcome.json["assets"]}


def rejects(workspace):
    return workspace.cli("rejects", "list", "--json").json["rejects"]


def same_rejects(found, recorded):
    """A later release may show more about a reject, and in another order."""
    expected = {one["id"]: one for one in recorded}
    return len(recorded) == 2 and {one["id"]: {key: one[key] for key in recorded[0]} for one in found} == expected
