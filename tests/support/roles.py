"""A PostgreSQL user that is no superuser."""

from tests.support.servers import PASSWORD


def as_new_role(database, grants):
    """Gives its vault entry. In `grants`, {role} stands for its name."""
    role = f"user_of_{database.name}"
    database.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'; {grants.format(role=role)}")
    return {"type": "basic", "credentials": {**database.credential["credentials"], "username": role}}
