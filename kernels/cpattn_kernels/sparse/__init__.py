"""Attention over keys that are listed for each query, and the scores by which an indexer chooses them.

choice.py                       which implementation runs
chunked.py, triton.py, cudnn.py the implementations: in PyTorch, on our kernels, and on NVIDIA's
interface.py                    what they take and give: start here
top_k.py                        the best columns of a table of scores
"""
