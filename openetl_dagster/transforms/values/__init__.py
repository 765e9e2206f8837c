"""Parses and searches values, for several steps."""

import pyarrow as pa

NO_TEXT = pa.scalar(None, pa.string())
