"""One forward and backward run of a model, with every module's input and output. It leaves the model as it was."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..distributed.sharding import Sharding
from ..utils import torch_state
from ..utils.attributes import attribute_set

LOSS = "the loss"
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


class Event(NamedTuple):
    """One call of a module."""

    module: str
    number: int


@dataclass
class Run:
    inputs: dict[Event, list[Tensor]] = field(default_factory=dict)
    outputs: dict[Event, list[Tensor]] = field(default_factory=dict)  # in the order in which the calls ended
    callers: dict[Event, Event | None] = field(default_factory=dict)
    results: dict[str, Tensor] = field(default_factory=dict)  # the loss and the gradients
    has_drawn: bool = False


def _plain(x: Tensor) -> Tensor:
    whole = x.full_tensor() if hasattr(x, "full_tensor") else x  # a DTensor
    return (whole.values() if whole.is_nested else whole.to_dense()).detach().clone()


@torch.no_grad()  # checkpointing counts the tensors that are saved, and recomputes without these hooks
def _tensors_in(nested: Any) -> list[Tensor]:
    return [_plain(x) for x in torch_state.leaves_of(nested) if isinstance(x, Tensor)]


@contextmanager
def _recording(model: nn.Module, run: Run) -> Iterator[None]:
    calls: Counter[str] = Counter()
    running: list[Event] = []

    def before(name: str, module: nn.Module, arguments: Any, keywords: Any) -> None:
        calls[name] += 1
        event = Event(name, calls[name])
        run.callers[event] = running[-1] if running else None
        running.append(event)
        with torch_state.unobserved():
            run.inputs[event] = _tensors_in((arguments, keywords))

    def after(module: nn.Module, arguments: Any, result: Any) -> None:
        with torch_state.unobserved():
            run.outputs[running.pop()] = _tensors_in(result)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                continue
            hooks.enter_context(module.register_forward_pre_hook(partial(before, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after, always_call=True))
        yield


@contextmanager
def _left_as_it_was(model: nn.Module) -> Iterator[None]:
    """Meanwhile it has no gradients and no dropout."""
    with ExitStack() as stack:
        for parameter in model.parameters():
            stack.enter_context(attribute_set(parameter, "grad", None))
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                stack.enter_context(attribute_set(module, name, buffer.clone()))
            if isinstance(module, _DROPOUTS):
                stack.enter_context(attribute_set(module, "p", 0.0))
            elif isinstance(module, nn.MultiheadAttention):
                stack.enter_context(attribute_set(module, "dropout", 0.0))
        yield


def record(model: nn.Module, loss_of: Callable[[Sharding], Tensor], sharding: Sharding, device: torch.device) -> Run:
    run = Run()
    devices = [] if device.type == "cpu" else [device]
    generators = [torch.default_generator, *(torch.cuda.default_generators[each.index] for each in devices)]
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices), _left_as_it_was(model):
        states = [generator.manual_seed(0).get_state() for generator in generators]
        with _recording(model, run):
            loss = loss_of(sharding)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise TypeError("loss_of must return this rank's loss as one number that has a gradient, before backward")
        loss.backward()
        run.has_drawn = not all(map(torch.equal, states, (generator.get_state() for generator in generators)))
        run.results[LOSS] = _plain(loss).reshape(())
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                run.results[f"the gradient of {name}"] = _plain(gradient)
    return run
