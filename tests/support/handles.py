"""A Serve handle under the names of `LLM`'s calls, so that one scenario can run on both."""

from contextlib import suppress


class HandleAsLLM:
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
