"""Elasticsearch as a source and as a target."""

from openetl_dagster.adapters.documents.elasticsearch import ElasticConfig
from openetl_dagster.adapters.documents.elasticsearch.store import ElasticStore
from openetl_dagster.adapters.documents.source import DocumentSource
from openetl_dagster.adapters.documents.target import DocumentTarget


class ElasticSource(DocumentSource[ElasticConfig]):
    def connect(self) -> ElasticStore:
        return ElasticStore(self.connection)

    def holds(self, table: str, identity: str) -> bool:
        # An alias may stand for several indices.
        return identity in self.store.identity(table).split(",")


class ElasticTarget(DocumentTarget[ElasticConfig]):
    def connect(self) -> ElasticStore:
        return ElasticStore(self.connection)

    def reader(self) -> ElasticSource:
        return ElasticSource(self.connection)
