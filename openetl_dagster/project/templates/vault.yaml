# ${NAME} is read from the environment or from .env, so this file need hold no secret.
app:
  type: basic
  credentials:
    url: ${APP_DATABASE_URL}
