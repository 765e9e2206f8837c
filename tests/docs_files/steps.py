from decimal import Decimal


def add_tax(row):
    return {**row, "tax": row["total"] * Decimal("0.25")}
