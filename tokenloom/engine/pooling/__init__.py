"""Pooling models: embedders, rerankers and classifiers, which give one vector for each text.

They run in the same processes as a model that generates, but have no KV cache and no sampler.
`inputs.py` checks a call, `tokenizing.py` packs its texts in chunks, `scheduler.py` shares each
step among the calls, and `worker.py` runs it. Only the last needs torch.
"""
