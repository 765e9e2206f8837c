"""The three kinds of vault entry that an API takes."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from openetl_dagster.config.base import Model, Names


def _fits_a_header(text: str) -> str:
    # A pasted key often ends in a line break.
    if not (text := text.strip()) or not (text.isascii() and text.isprintable()):
        raise ValueError("expected one line of plain ASCII characters")
    return text


Secret = Annotated[str, AfterValidator(_fits_a_header)]


class ApiKey(Model):
    api_key: Secret = Field(repr=False, description="The key or token.")
    api_secret: str | None = Field(None, repr=False, description="Not used.")


class Login(Model):
    username: str = Field(description="The user.")
    password: str = Field("", repr=False, description="The password.")


class OAuthClient(Model):
    client_id: str | None = Field(None, description="The id of your app at the service.")
    client_secret: str | None = Field(None, repr=False, description="Its secret.")
    refresh_token: str | None = Field(None, repr=False, description="Leave it out, and run `openetl auth`.")
    access_token: str | None = Field(None, repr=False, description="Used until the service refuses it.")
    scopes: Names = Field((), description="What to ask for. By default, what the pipelines' endpoints need.")
    grant_type: Literal["authorization_code", "client_credentials"] = Field(
        "authorization_code", description="`client_credentials` needs no consent."
    )

    @model_validator(mode="after")
    def _can_get_a_token(self) -> Self:
        if not self.client_id and not self.access_token:
            raise ValueError("give client_id, or at least access_token")
        if self.access_token:
            _fits_a_header(self.access_token)
        return self
