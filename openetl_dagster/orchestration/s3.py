"""Gives S3 connections the client of dagster-aws's resource."""

from dataclasses import replace
from typing import Any

from openetl_dagster.adapters.s3.config import REQUEST_RETRIES, S3Config, client_settings
from openetl_dagster.core.adapter import Connection


def with_client(connection: Connection[Any]) -> Connection[Any]:
    """The resource is made here and kept by no definition, since Dagster shows and stores a resource's fields."""
    if not isinstance(connection.config, S3Config):
        return connection
    from dagster_aws.s3 import S3Resource

    from openetl_dagster.adapters.s3.bucket import client_errors

    with client_errors():
        resource = S3Resource(max_attempts=REQUEST_RETRIES, **client_settings(connection))
        return replace(connection, client=resource.get_client())
