# One adapter as an Airbyte source. From the repository's root:
#   docker build -f deploy/airbyte/Dockerfile --build-arg ADAPTER=postgresql -t source-openetl-postgresql .
FROM python:3.11-slim AS build
# The extras that the adapter's driver needs, as in "[mysql]".
ARG EXTRAS=""
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY openetl_dagster ./openetl_dagster
RUN python -m venv /opt/openetl && /opt/openetl/bin/pip install --no-cache-dir -c constraints.txt ".${EXTRAS}"

FROM python:3.11-slim
ARG ADAPTER=postgresql
COPY --from=build /opt/openetl /opt/openetl
# ENTRYPOINT cannot read a build argument, so a script holds it. The last line fails the build on an unknown adapter.
RUN useradd --uid 1000 --create-home --home-dir /airbyte airbyte \
    && printf '#!/bin/sh\nexec /opt/openetl/bin/openetl airbyte %s "$@"\n' "${ADAPTER}" > /usr/local/bin/source-openetl \
    && chmod 755 /usr/local/bin/source-openetl \
    && /usr/local/bin/source-openetl spec
USER airbyte
WORKDIR /airbyte
ENV AIRBYTE_ENTRYPOINT=/usr/local/bin/source-openetl
ENTRYPOINT ["/usr/local/bin/source-openetl"]
