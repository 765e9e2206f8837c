"""Makes connections under Dagster, where S3's client comes from dagster-aws's resource."""

from dataclasses import replace
from typing import Any

from openetl_dagster.adapters.s3.config import REQUEST_RETRIES, S3Config, client_settings
from openetl_dagster.config.credentials.vault import Vault
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.plan import Side


def connect(side: Side[Any], vault: Vault) -> Connection[Any]:
    """No definition holds the S3 resource, since Dagster shows and stores a resource's fields."""
    connection = side.connection(vault)
    if not isinstance(connection.config, S3Config):
        return connection
    from dagster_aws.s3 import S3Resource

    from openetl_dagster.adapters.s3.bucket import client_errors

    with client_errors():
        resource = S3Resource(max_attempts=REQUEST_RETRIES, **client_settings(connection))
        return replace(connection, client=resource.get_client())
