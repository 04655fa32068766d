"""A batch, a stream and a JSON answer, in this process.

python examples/offline.py [MODEL]
"""

import sys

from tokenloom import LLM, Request

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
with LLM(model) as llm:
    requests = [Request("Once upon a time"), Request("The tide", beam_width=3)]
    for result in llm.generate(requests, max_tokens=16):
        print("batch:", repr(result.outputs[0].text))

    messages = [{"role": "user", "content": "Is a moth an insect or a bird?"}]
    for delta in llm.stream(messages=messages, max_tokens=24):
        print(delta.outputs[0].text, end="", flush=True)

    kinds = {"kind": {"enum": ["insect", "bird"]}}
    schema = {"properties": kinds, "required": ["kind"], "additionalProperties": False}
    result = llm.generate(
        messages=messages, structured_outputs={"json": {"type": "object"} | schema}
    )
    print("\njson:", result.outputs[0].text)
