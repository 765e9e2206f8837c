import json

import pytest

from tests.support.workspace import file


class Folder:
    """Files on disk or in a bucket, read by a pipeline that writes out.jsonl."""

    def __init__(self, workspace, bucket=None):
        self.workspace, self.bucket = workspace, bucket

    def put(self, files):
        for name, content in files.items():
            content = content.encode() if isinstance(content, str) else content
            if self.bucket:
                self.bucket.put(name, content)
            else:
                (path := self.workspace / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)

    def move(self, name, to):
        if self.bucket:
            self.bucket.put(to, self.bucket.get(name))
            self.bucket.delete(name)
        else:
            (self.workspace / to).parent.mkdir(exist_ok=True)
            (self.workspace / name).rename(self.workspace / to)

    def pipeline(self, path="in", config=None, **keys):
        self.workspace.pipeline((self.bucket or file)(path, **(config or {})), file("out.jsonl"), **keys)

    def read(self, files, path="in", **config):
        self.put(files)
        self.pipeline(path, config)
        return self.sync()

    def sync(self, **request):
        self.warnings = []
        self.workspace.sync(self, **request)
        return self.rows

    @property
    def rows(self):
        return [json.loads(line) for line in (self.workspace / "out.jsonl").read_text().splitlines()]

    def warning(self, message):
        self.warnings.append(message)

    def __getattr__(self, name):
        """It is the observer of its syncs, and only keeps their warnings."""
        return lambda *args, **keys: None


@pytest.fixture
def disk(workspace):
    return Folder(workspace)


@pytest.fixture(params=["disk", "s3"])
def folder(request, workspace):
    return Folder(workspace, request.getfixturevalue("bucket") if request.param == "s3" else None)
