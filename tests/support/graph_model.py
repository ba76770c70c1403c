"""A model of a CUDA graph, for Triton's interpreter. A replay repeats the kernels on the same memory, and no Python."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cpattn.utils import torch_state
from cpattn_kernels.runtime import gpu, launch


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._work = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a graph cannot sync"
        result = function(*arguments, **(keywords or {}))

        def repeat():
            again = function(*arguments, **(keywords or {}))
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                old.copy_(new)

        if not function.is_view and "empty" not in function.__name__:
            self._work.append(repeat)
        return result

    def note(self, recorded):
        self._work.append(lambda: launch.run(recorded))

    @torch.no_grad()
    def replay(self):
        for work in self._work:
            work()


@contextmanager
def capture(device):
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph
        return
    graph = Graph()
    with (
        mock.patch.object(gpu, "is_capturing", lambda device: True),
        mock.patch.object(torch_state, "observes_operators", lambda tensors: False),
        mock.patch.object(launch, "run", graph.note),
        graph,
    ):
        yield graph
