# The OpenETL demo. shop.duckdb stands in for a shop's database.
pipelines:
  - id: shop
    description: Copies the shop into warehouse.duckdb.
    source:
      adapter_id: duckdb
      config: {path: shop.duckdb, tables: [customers, products, orders]}
    cdc: {tracking_column: updated_at, include_deletes: true}
    sensor: {interval: 5s}
    overrides:
      orders:
        partitions: {every: daily, start: START, column: ordered_at}

  - id: exports
    description: Hands the large orders on as Parquet.
    source:
      adapter_id: duckdb
      config: {path: warehouse.duckdb, table: orders}
      fields: [id, customer_id, total, ordered_at]
      filters:
        - {field: total, operator: ">=", value: 500}
        - {field: status, operator: NOT IN, value: [cancelled]}
    target:
      adapter_id: file
      config: {path: exports/large_orders.parquet}
    sensor: {interval: 5s}
    schedule: {cron: "*/10 * * * *"}
