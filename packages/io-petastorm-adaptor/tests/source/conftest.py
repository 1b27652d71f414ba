import pytest
from bucket_server import serve_buckets


@pytest.fixture
def server(tmp_path):
    """A mock of S3 whose buckets are the directories in `tmp_path`."""
    with serve_buckets(tmp_path) as server:
        yield server
