import textwrap
import uuid

import pytest


@pytest.fixture
def module(workspace):
    """Writes Python beside the configuration, and gives its module's name."""

    def write(text):
        name = f"mine_{uuid.uuid4().hex[:8]}"
        (workspace / f"{name}.py").write_text(textwrap.dedent(text))
        return name

    return write
