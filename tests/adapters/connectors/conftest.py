from tests.support.connectors import script, source_faker, tap_jsonl

__all__ = ["script", "source_faker", "tap_jsonl"]
