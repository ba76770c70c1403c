"""Global memory with its bounds checked, shared memory with its races checked, and TMA between them."""

import types

import numpy as np
import torch

from .block import current

IN_FLIGHT = 2**30  # the tick of a read that has begun and not been awaited


class Race(AssertionError):
    pass


class Pointer:
    def __init__(self, memory, offset):
        self.memory = memory
        self.offset = offset
        self.dtype = types.SimpleNamespace(element_ty=memory.dtype)

    @classmethod
    def to(cls, x):
        size = x.untyped_storage().nbytes() // x.element_size()
        return cls(x.detach().as_strided([size], [1], 0), x.storage_offset())

    def __add__(self, offset):
        return Pointer(self.memory, self.offset + torch.as_tensor(offset).long())

    def select(self, mask):
        offset, mask = torch.broadcast_tensors(torch.as_tensor(self.offset), torch.as_tensor(mask))
        chosen = offset[mask]
        assert bool(((chosen >= 0) & (chosen < len(self.memory))).all()), "an access lies outside its tensor"
        return chosen, mask


class _History:
    """For each agent and each element of an allocation, the ticks of the last write and the last read."""

    def __init__(self, size):
        self.size = size
        self.writes = {}
        self.reads = {}
        self.unfenced = np.zeros(size, dtype=bool)

    def ticks(self, accesses, agent):
        if agent not in accesses:
            accesses[agent] = np.zeros(self.size, dtype=np.int32)
        return accesses[agent]


class Shared:
    """A view of an allocation in shared memory."""

    def __init__(self, data, history=None):
        self.data = data
        self.shape = list(data.shape)
        self.dtype = data.dtype
        self._history = history or _History(data.numel())

    def index(self, number):
        assert 0 <= int(number) < self.shape[0]
        return Shared(self.data[int(number)], self._history)

    def slice(self, start, length, dim=0):
        return Shared(self.data.narrow(dim, start, length), self._history)

    def permute(self, order):
        return Shared(self.data.permute(order), self._history)

    def _own(self, per_element):
        strides = [stride * per_element.itemsize for stride in self.data.stride()]
        start = self.data.storage_offset() * per_element.itemsize
        return np.ndarray(self.shape, per_element.dtype, per_element, start, strides)

    def _check(self, accesses, what, by_threads):
        partition = current.partition
        for agent, ticks in accesses.items():
            if by_threads and agent == partition.agent("threads"):
                continue  # the compiler orders those
            if self._own(ticks).max() > partition.clock[agent]:
                raise Race(f"{partition.name} {what} {agent}")

    def begin_read(self, agent, tick, by_threads=False):
        self._check(self._history.writes, "reads a buffer that may still be written by", by_threads)
        if not by_threads and self._own(self._history.unfenced).any():
            raise Race(f"{current.partition.name} hands a buffer to the tensor cores or TMA without a fence")
        self.note_read(agent, tick)

    def note_read(self, agent, tick):
        self._own(self._history.ticks(self._history.reads, agent))[...] = tick

    def check_write(self, by_threads=False):
        self._check(self._history.reads, "overwrites a buffer that may still be read by", by_threads)
        self._check(self._history.writes, "overwrites a buffer that may still be written by", by_threads)

    def note_write(self, agent, tick):
        self._own(self._history.ticks(self._history.writes, agent))[...] = tick

    def fence(self):
        self._own(self._history.unfenced)[...] = False

    def load(self, layout):
        agent = current.partition.agent("threads")
        self.begin_read(agent, current.partition.clock[agent] + 1, by_threads=True)
        return self.data.clone()

    def store(self, tile):
        assert (list(tile.shape), tile.dtype) == (self.shape, self.dtype)
        agent = current.partition.agent("threads")
        self.check_write(by_threads=True)
        self.note_write(agent, current.partition.clock[agent] + 1)
        self._own(self._history.unfenced)[...] = True
        current.partition.stored.append(self)
        self.data.copy_(tile)


class Descriptor:
    """It follows the shape and strides that the real descriptor gets, and holds them to the driver's rules."""

    def __init__(self, tiles):
        x = tiles.tensor
        self._base = Pointer.to(x) + tiles.base_offset()
        self._shape, self._strides, block = tiles.shape(), tiles.strides(), tiles.block_shape()
        assert (x.data_ptr() + tiles.base_offset() * x.element_size()) % 16 == 0 and self._strides[-1] == 1
        assert all(0 < stride * x.element_size() < 2**40 for stride in self._strides)
        assert all(stride * x.element_size() % 16 == 0 for stride in self._strides[:-1])
        assert all(0 < size <= 256 and size & (size - 1) == 0 for size in block) and min(self._shape) > 0
        self.dtype = x.dtype
        self.block_type = types.SimpleNamespace(shape=block, nbytes=int(np.prod(block)) * x.element_size())

    def window(self, coordinates):
        """The part of the tile at these coordinates that lies inside the descriptor's shape."""
        coordinates = [int(each) for each in coordinates]
        assert min(coordinates) >= 0 and coordinates[-1] * self.dtype.itemsize % 16 == 0
        limits = zip(coordinates, self._shape, self.block_type.shape, strict=True)
        sizes = [max(min(size - start, block), 0) for start, size, block in limits]
        if 0 in sizes:
            return torch.empty(0, 0, dtype=self.dtype)
        offset = int(self._base.offset) + int(np.dot(coordinates, self._strides))
        return self._base.memory.as_strided(sizes[3:], self._strides[3:], offset)  # which checks the bounds
