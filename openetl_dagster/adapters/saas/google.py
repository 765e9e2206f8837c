"""What Google's APIs share."""

from openetl_dagster.adapters.api import OAuth

# Without both parameters, a repeated consent gives no refresh token.
OAUTH = OAuth(
    "https://accounts.google.com/o/oauth2/v2/auth",
    "https://oauth2.googleapis.com/token",
    params={"access_type": "offline", "prompt": "consent"},
)


def scope(name: str) -> tuple[str]:
    return (f"https://www.googleapis.com/auth/{name}",)
