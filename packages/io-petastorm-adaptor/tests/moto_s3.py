"""A writable S3 server on loopback."""

import contextlib
import logging
import threading

import pytest
from pyarrow import fs


@contextlib.contextmanager
def serve_s3(middleware_class, bucket):
    """Yield moto in `middleware_class`, with the attributes `endpoint` and `filesystem`."""
    moto = pytest.importorskip("moto.server")
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    middleware = middleware_class(moto.create_backend_app("s3"))
    listener = make_server("127.0.0.1", 0, middleware, threaded=True)
    thread = threading.Thread(target=listener.serve_forever, args=(0.02,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        thread.start()
        try:
            middleware.endpoint = f"127.0.0.1:{listener.port}"
            middleware.filesystem = fs.S3FileSystem(
                access_key="dummy",
                secret_key="dummy",
                region="us-east-1",
                scheme="http",
                endpoint_override=middleware.endpoint,
                request_timeout=60,
                allow_bucket_creation=True,
                retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
            )
            middleware.filesystem.create_dir(bucket)
            yield middleware
        finally:
            listener.shutdown()
            thread.join()
            listener.server_close()
