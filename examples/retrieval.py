"""Answer a question from documents, with the three models that retrieval.yaml deploys.

python examples/retrieval.py [URL]
"""

import sys

import numpy as np
from openai import OpenAI

URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
QUESTION = "What is the name of the lighthouse keeper's cat?"
DOCUMENTS = [
    "The ferry to the island leaves at nine, and returns at five.",
    "The lighthouse was built in 1871, and its lamp is seen from twenty miles away.",
    "The baker has a dog named Crumpet.",
    "The lighthouse keeper lives with a grey cat named Biscuit.",
    "Most cats sleep for more than twelve hours a day.",
    "The harbour freezes over in January.",
]
client = OpenAI(base_url=f"{URL}/v1", api_key="none")

# The embedder finds candidates. Its vectors have length 1, so their product is the cosine.
reply = client.embeddings.create(model="embedder", input=[QUESTION, *DOCUMENTS])
question, *documents = (np.array(item.embedding) for item in reply.data)
candidates = [DOCUMENTS[at] for at in np.argsort(np.dot(documents, -question))[:4]]

# The reranker reads each candidate together with the question, and picks the best.
asked = {"model": "reranker", "query": QUESTION, "documents": candidates, "top_n": 1}
(best,) = client.post("/rerank", body=asked, cast_to=object)["results"]
source = best["document"]["text"]
print(f"source: {source} ({best['relevance_score']:.2f})")

messages = [{"role": "user", "content": f"{source}\n\n{QUESTION}"}]
chat = client.chat.completions.create(model="chat", messages=messages, max_tokens=24, temperature=0)
print(f"answer: {chat.choices[0].message.content}")
