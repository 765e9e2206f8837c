# Check this file with `openetl validate`, then sync with `openetl run`.
pipelines:
  - id: app
    source:
      adapter_id: postgresql
      credential_id: app                  # an entry of vault.yaml
      config: {schema: public, tables: ["*"]}
    target:
      adapter_id: duckdb
      config: {path: warehouse.duckdb}
    # Each run replaces the tables. To read only what changed, add one of:
    # cdc: {tracking_column: updated_at, include_deletes: true}
    # cdc: {method: log}
