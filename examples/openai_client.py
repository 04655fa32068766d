"""A streamed chat with `tokenloom serve`, through the `openai` package.

python examples/openai_client.py [URL]
"""

import os
import sys

from openai import OpenAI

url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"
with OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("TOKENLOOM_API_KEY", "none")) as client:
    model = client.models.list().data[0].id
    print(f"{model}: ", end="")
    for chunk in client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "Why are there two tides a day?"}],
        max_tokens=48,
        stream=True,
        extra_body={"top_k": 40},  # any of tokenloom's own fields
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print(f"\nended by {chunk.choices[0].finish_reason}")
