"""Operations on one row, as Polars expressions. Flows and pipelines share them."""
