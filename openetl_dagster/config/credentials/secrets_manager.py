"""A credential's keys from AWS Secrets Manager."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import orjson
from pydantic.alias_generators import to_snake

from openetl_dagster.config import secrets

# The key names in the secrets that RDS writes.
_OTHER_NAMES = {"dbname": "database"}


def fetch_secret(secret_id: str, keys: Collection[str]) -> dict[str, Any]:
    """The secret's values for `keys`. A plain text is taken as the API key, or else the URL. Raises ValueError."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    region = secret_id.split(":")[3] if secret_id.startswith("arn:") and secret_id.count(":") > 5 else None
    try:
        client = boto3.session.Session().client("secretsmanager", region_name=region)
        text = client.get_secret_value(SecretId=secret_id).get("SecretString")
    except (BotoCoreError, ClientError) as error:
        raise ValueError(f"AWS Secrets Manager did not give it: {secrets.redact(str(error))}") from None
    if text is None:
        raise ValueError("it is binary. Store the credential's keys as a JSON object")
    with suppress(orjson.JSONDecodeError):
        if isinstance(fields := orjson.loads(text), dict):
            named = {_OTHER_NAMES.get(name, to_snake(name)): value for name, value in fields.items()}
            if found := {name: value for name, value in named.items() if name in keys}:
                return found
            raise ValueError(f"it has none of the keys {', '.join(keys)}")
    if text.lstrip().startswith("{"):
        raise ValueError("it is no valid JSON")
    return {"api_key" if "api_key" in keys else "url": text.strip()}
