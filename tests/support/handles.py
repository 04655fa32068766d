"""Helpers for a Serve that this process is connected to."""

import time
from contextlib import suppress


def deploy_config(config):
    """As the dashboard does for `serve deploy`."""
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    _get_global_client().deploy_apps(ServeDeploySchema(**config))


def replica_states(application, deployment):
    """How many are in each state. None until the deployment exists."""
    from ray import serve

    time.sleep(0.2)  # it is asked in loops, and takes the controller's time
    status = serve.status().applications.get(application)
    assert not status or status.status != "DEPLOY_FAILED", status
    found = status and status.deployments.get(deployment)
    return found and dict(found.replica_states)


class HandleAsLLM:
    """A handle under the names of `LLM`'s calls, so that one scenario can run on both."""

    def __init__(self, handle):
        self._handle = handle

    def submit(self, request, **fields):
        return self._handle.generate.remote(request, **fields)

    def generate(self, request, **fields):
        return self.submit(request, **fields).result()

    def stream(self, request, **fields):
        response = self._handle.options(stream=True).stream.remote(request, **fields)

        def deltas():
            with suppress(GeneratorExit):
                for delta in response:  # noqa: UP028
                    yield delta
            response.cancel()

        return deltas()
