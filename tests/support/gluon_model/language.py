"""The stand-in for `cpattn_kernels.hopper.gluon`. Tiles are PyTorch tensors, and layouts are ignored."""

import inspect
import types

import torch

from .block import Barrier, Block, Partition, current
from .memory import IN_FLIGHT, Descriptor, Pointer, Shared

descriptor = Descriptor
tanh = torch.tanh
_tensor = torch.as_tensor


def constexpr_function(function):
    return function


def _on_device(argument):
    if isinstance(argument, torch.Tensor):
        return Pointer.to(argument)
    if isinstance(argument, tuple):
        return argument._make(map(_on_device, argument))
    return getattr(argument, "value", argument)  # of a `constexpr`


class _Kernel:
    def __init__(self, function):
        self._function = function

    def __getitem__(self, grid):
        def launch(**arguments):
            given = {name: _on_device(arguments[name]) for name in inspect.signature(self._function).parameters}
            for number in range(grid[0]):
                current.partition = Partition(Block(number, grid[0]), "the prologue")
                self._function(**given)

        return launch


def jit(function=None, do_not_specialize=None):
    """Only a kernel has lengths, which it must not be specialised for."""
    return _Kernel if do_not_specialize else function


def _load(pointer, mask=True, other=0):
    if mask is True:
        assert 0 <= pointer.offset < len(pointer.memory)
        return pointer.memory[pointer.offset].clone()
    chosen, mask = pointer.select(mask)
    return torch.full(mask.shape, other, dtype=pointer.memory.dtype).masked_scatter_(mask, pointer.memory[chosen])


def _store(pointer, tile, mask):
    chosen, mask = pointer.select(mask)
    assert tile.dtype == pointer.memory.dtype
    pointer.memory[chosen] = tile[mask]


def _atomic_add(pointer, tile, mask, sem):
    chosen, mask = pointer.select(mask)
    pointer.memory.index_add_(0, chosen, tile[mask])


class _Barriers(list):
    def index(self, number):
        assert number >= 0
        return self[int(number)]


def _allocate(dtype, shape, layout):
    if dtype == torch.int64:
        return _Barriers(types.SimpleNamespace() for _ in range(shape[0]))
    return Shared(torch.full(shape, torch.nan, dtype=dtype))


def _no_layout(*arguments, **keywords):
    return None


gl = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in ("int32", "int64", "float32", "exp2", "log2", "sum")},
    **dict.fromkeys(["BlockedLayout", "DotOperandLayout", "SliceLayout", "SwizzledSharedLayout"], _no_layout),
    **dict.fromkeys(["NVMMADistributedLayout", "NVMMASharedLayout"], _no_layout),
    allocate_shared_memory=_allocate,
    arange=lambda start, stop, layout: torch.arange(start, stop, dtype=torch.int32),
    atomic_add=_atomic_add,
    cdiv=lambda a, b: (a + b - 1) // b,
    constexpr=lambda value: value,
    convert_layout=lambda tile, layout: tile,
    full=lambda shape, value, dtype, layout: torch.full(shape, value, dtype=dtype),
    load=_load,
    max=torch.amax,
    maximum=lambda a, b: torch.maximum(_tensor(a), _tensor(b)),
    minimum=lambda a, b: torch.minimum(_tensor(a), _tensor(b)),
    num_programs=lambda axis: _tensor(current.partition.block.count),
    program_id=lambda axis: _tensor(current.partition.block.number),
    static_range=range,
    store=_store,
    to_tensor=_tensor,
    uint32=torch.int64,
    warp_specialize=lambda parts, warps, registers: current.partition.block.specialize(parts),
    where=lambda condition, a, b: torch.where(_tensor(condition), a, b),
    zeros=lambda shape, dtype, layout: torch.zeros(shape, dtype=dtype),
)


def _arrive(place):
    place.barrier.arrive()
    current.partition.pause()


mbarrier = types.SimpleNamespace(
    MBarrierLayout=_no_layout,
    init=lambda place, count: setattr(place, "barrier", Barrier(count)),
    arrive=_arrive,
    expect=lambda place, size: place.barrier.arrive(size),
    wait=lambda place, parity: place.barrier.wait(int(parity)),
)


def bits(dtype):
    return dtype.itemsize * 8


def sync_warps():
    current.partition.tick("threads")


def fence_async_shared():
    while current.partition.stored:
        current.partition.stored.pop().fence()


def tma_load(tensor, coordinates, place, buffer):
    assert buffer.shape == tensor.block_type.shape[3:] and buffer.dtype == tensor.dtype
    window = tensor.window(coordinates)
    buffer.check_write()
    buffer.data.zero_()[: window.shape[0], : window.shape[1]] = window
    buffer.note_write(place.barrier.name, place.barrier.land(tensor.block_type.nbytes))


def tma_add(tensor, coordinates, buffer):
    assert buffer.shape == tensor.block_type.shape[3:] and buffer.dtype == tensor.dtype
    buffer.begin_read(current.partition.agent("additions"), IN_FLIGHT)
    current.partition.additions.append((tensor.window(coordinates), buffer))


def tma_wait(left):
    partition = current.partition
    while len(partition.additions) > left:
        window, buffer = partition.additions.popleft()
        window += buffer.data[: window.shape[0], : window.shape[1]]
        buffer.note_read(partition.agent("additions"), partition.tick("additions"))


class _Product:
    """Its value can be used only by another product, or after a wait."""

    def __init__(self, a, b, total):
        self.buffers = [x for x in (a, b) if isinstance(x, Shared)]
        a, b = (x.data if isinstance(x, Shared) else x for x in (a, b))
        assert a.dtype == b.dtype and a.dtype.itemsize == 2 and len(a) == 64
        self.value = a.float() @ b.float() + (total.value if isinstance(total, _Product) else total)


def warpgroup_mma(a, b, total, use_acc=True, is_async=False):
    assert is_async
    product = _Product(a, b, total if use_acc else torch.zeros_like(total))
    for buffer in product.buffers:
        buffer.begin_read(current.partition.agent("products"), IN_FLIGHT)
    current.partition.products.append(product)
    return product


def warpgroup_mma_wait(left, deps):
    partition = current.partition
    agent = partition.agent("products")
    while len(partition.products) > left:
        tick = partition.tick("products")
        for buffer in partition.products.popleft().buffers:
            buffer.note_read(agent, tick)
    for buffer in (buffer for product in partition.products for buffer in product.buffers):
        buffer.note_read(agent, IN_FLIGHT)
    assert not any(x is product for x in deps for product in partition.products), "a result is used in flight"
    values = [x.value if isinstance(x, _Product) else x for x in deps]
    return values[0] if len(values) == 1 else values
