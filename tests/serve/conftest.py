import pytest

from tests.support.servers import free_port, served

# A context so long that a request which is never ended would outlast any test.
TINY_SETTINGS = {
    "served_model_name": "tiny",
    "dtype": "float32",
    "max_batch_size": 4,
    "kv_cache_tokens": 1 << 20,
    "hf_overrides": {"max_position_embeddings": 1 << 20},
}


@pytest.fixture(scope="session")
def tiny_settings(tiny):
    return {"model": str(tiny("llama")), **TINY_SETTINGS}


@pytest.fixture(scope="session")
def cluster():
    """The shared Ray, with Serve's default proxy. Gives its URL."""
    import ray
    from ray import serve

    port = free_port()
    ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False)
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    yield f"http://127.0.0.1:{port}"
    serve.shutdown()
    ray.shutdown()


@pytest.fixture(scope="session")
def handle(cluster, tiny_settings):
    from ray import serve

    from tokenloom.rayapp import build_app

    return serve.run(build_app(tiny_settings))


@pytest.fixture(scope="session")
def command_line_server(tiny_settings):
    """The same model from `tokenloom serve`, which goes through HAProxy."""
    flags = [
        "--served-model-name=tiny", "--dtype=float32", "--max-num-seqs=4",
        f"--kv-cache-tokens={1 << 20}", f'--hf-overrides={{"max_position_embeddings": {1 << 20}}}',
    ]  # fmt: skip
    with served(tiny_settings["model"], *flags) as process:
        yield process.url


@pytest.fixture(scope="session", params=["default proxy", "HAProxy"])
def url(request):
    if request.param == "HAProxy":
        return request.getfixturevalue("command_line_server")
    request.getfixturevalue("handle")
    return request.getfixturevalue("cluster")
