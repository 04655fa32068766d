"""Runs transformers' own code for a decoder that has no family here.

Each token of a step is given to the model as a sequence of its own, with its position. So tokens
meet only in transformers' attention interface, where our paged attention is registered, and how
they are batched or chunked cannot matter.

`inspection.py` refuses the models for which that is not the plain forward pass, and describes the
others in a `TransformersSpec`. A worker builds `model.py` from that. Only `spec.py` can be imported
without torch and transformers.
"""
