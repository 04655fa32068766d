"""The bookkeeping of the paged KV cache. The tensors themselves belong to the workers.

A *block* is a run of `block_size` tokens. A *page* is the pool's unit of memory: it holds the KV of
one block for the layers of one cache group, or a part of a snapshot of recurrent state.
"""
