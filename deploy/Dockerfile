# One image for the webserver, the daemon and the workers. From the checkout:
#   docker build -f deploy/Dockerfile -t openetl .
# Mount your project at /project, or copy it there in an image of your own.
FROM python:3.11-slim

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY openetl_dagster /source/openetl_dagster
RUN pip install --no-cache-dir --only-binary :all: -c /source/constraints.txt '/source[all]' \
    && useradd --create-home openetl \
    && install -d -o openetl /dagster /project

COPY deploy/dagster.yaml deploy/workspace.yaml /dagster/
ENV DAGSTER_HOME=/dagster \
    DAGSTER_DISABLE_TELEMETRY=true \
    OPENETL_CONFIG=/project/openetl.yaml
USER openetl
WORKDIR /dagster
CMD ["celery", "--app", "openetl_dagster.orchestration.workers", "worker", "--concurrency", "1"]
