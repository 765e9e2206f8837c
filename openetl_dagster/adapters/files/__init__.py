"""Local files."""

from openetl_dagster.adapters.files.config import FileConfig
from openetl_dagster.core.adapter import Adapter, Addresses, Capabilities, Category, Endpoint

ADAPTER = Adapter(
    id="file",
    name="Files",
    type="file",
    category=Category.STORAGE,
    image="file",
    config_model=FileConfig,
    endpoints=(
        Endpoint("read", "download", "The rows of a file, or of all files that match a glob."),
        Endpoint("write", "upload", "Write the rows to a file."),
    ),
    capabilities=Capabilities(
        modes=("replace", "append", "upsert"), atomic=True, own_cursor=True, parallel_tables=True
    ),
    addresses=Addresses(schemes=("file",), suffixes=("",)),
    source="openetl_dagster.adapters.files.source:FileSource",
    target="openetl_dagster.adapters.files.target:FileTarget",
)
