import subprocess
import sys

PROBE = """
import importlib.util, sys
import pyarrow as pa
from openetl_dagster import ETL

assert ETL.extract([{"n": 1}]).collect() == [{"n": 1}]
assert importlib.util.find_spec("pandas") and "pandas" not in sys.modules

import pandas as pd

assert pa.array(pd.Series([1.5, float("nan")])).to_pylist() == [1.5, None]
assert pa.table(pd.DataFrame({"n": [1]})).schema.pandas_metadata
"""


def test_a_sync_leaves_pandas_out_and_pyarrow_still_knows_frames_that_come_later(tmp_path):
    subprocess.run([sys.executable, "-c", PROBE], cwd=tmp_path, check=True)
