"""A causal LM's standard loss, with each rank taking only its own tokens through the output layer.

The model's own `forward` runs, with two stand-ins. The output layer scores this rank's labels and returns logits for
no token. The loss function gathers the scores. A trial first finds what the model does between the two.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.loss.loss_utils import ForCausalLMLoss

from cpattn_kernels.ranges import Ints

from ...utils.torch_state import untraced
from . import log_probs
from .log_probs import OutputLayer
from .shard import current_shard
from .structure import IGNORED
from .trial import Trial
from .whole import WholeCall
from .wrapping import Forward

_TINY, _HUGE = 2.0**-20, 2.0**40  # projections that a softcap leaves as they are, and that it saturates


class Form(NamedTuple):
    """What lies between a model's output layer and its loss."""

    vocabulary: int
    scale: float
    softcap: float | None
    heeds_shift_labels: bool

    def targets(self, keywords: Mapping[str, Any]) -> Tensor:
        if self.heeds_shift_labels and keywords.get("shift_labels") is not None:
            return keywords["shift_labels"]
        return next_labels(keywords["labels"])


def next_labels(labels: Tensor) -> Tensor:
    return pad(labels[:, 1:], (0, 1), value=IGNORED)


def has_standard_loss(model: Any) -> bool:
    if not model.can_generate() or model.get_output_embeddings() is None:
        return False
    return model.loss_function is ForCausalLMLoss


@contextmanager
def _setting(module: Any, name: str, value: Any) -> Iterator[None]:
    state = vars(module)
    before = {name: state[name]} if name in state else {}
    state[name] = value
    try:
        yield
    finally:
        del state[name]
        state.update(before)


class _Probe:
    """The stand-ins of the trial, and what they see."""

    def __init__(self, head: Any) -> None:
        self._head = head
        self._project = head.forward
        self.states: list[Tensor] = []
        self.projections: list[tuple[Tensor, Tensor]] = []
        self.losses: list[tuple[Tensor, Tensor, dict[str, Any]]] = []

    def note_states(self, module: Any, inputs: Any, results: Any) -> None:
        self.states.append(results["last_hidden_state"])

    def project(self, hidden: Tensor) -> Tensor:
        if any(hasattr(weight, "device_mesh") for weight in self._head.parameters()):
            raise NotImplementedError("the output layer is tensor-parallel")
        shape = self._project(hidden).shape
        made_up = 20 * torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        made_up[0, 0, 0], made_up[0, 1, 0] = _TINY, _HUGE
        self.projections.append((hidden, made_up.to(hidden.device)))
        return self.projections[-1][1].clone()

    def loss(self, logits: Tensor, labels: Tensor, vocab_size: int, **keywords: Any) -> Tensor:
        self.losses.append((logits, labels, keywords))
        return logits.new_ones(())


def _is_multiple(x: Tensor, of: Tensor) -> bool:
    x, of = x.float(), of.float()
    return x.shape == of.shape and bool((x - of * (x.norm() / of.norm())).norm() <= 1e-2 * x.norm())


def find_form(model: Any, backbone: Any, forward: Callable[..., Any]) -> Form | None:
    """`None` unless the loss is the cross entropy of the backbone's result, projected, scaled and softcapped."""
    head, trial = model.get_output_embeddings(), Trial(model, forward)
    probe, labels, shift_labels = _Probe(head), trial.tokens, trial.tokens.flip(1)
    keywords = {"labels": labels, "shift_labels": shift_labels, "return_dict": True}
    if hasattr(model.config.get_text_config(), "output_router_logits"):
        keywords["output_router_logits"] = False
    try:
        with (
            trial.evaluating(but=model),
            backbone.register_forward_hook(probe.note_states),
            _setting(head, "forward", probe.project),
            _setting(model, "_loss_function", probe.loss),
        ):
            loss = trial.run(None, keywords)["loss"]
        (states,), ((hidden, projected),) = probe.states, probe.projections
        ((logits, passed_labels, passed),) = probe.losses
    except (AttributeError, TypeError, LookupError, ValueError, RuntimeError):
        return None
    is_plain = loss == 1 and torch.equal(passed_labels, labels) and passed.get("ignore_index", IGNORED) == IGNORED
    if not is_plain or logits.shape != projected.shape or not _is_multiple(hidden, states):
        return None
    scale, highest = float(logits[0, 0, 0]) / _TINY, float(logits[0, 1, 0])
    softcap = highest if highest < scale * _HUGE / 2 else None
    layer = OutputLayer(probe.project, logits.shape[2], scale, softcap)
    if not torch.allclose(layer.finish(projected), logits.float(), rtol=1e-5, atol=0):
        return None
    passed_shift = passed.get("shift_labels")
    if passed_shift is not None and not torch.equal(passed_shift, shift_labels):
        return None
    return Form(logits.shape[2], scale, softcap, heeds_shift_labels=passed_shift is not None)


class Scorer:
    """The stand-ins of a real call.

    Attributes:
        scores: Once the model has run, the log-probabilities of the whole batch's targets.
    """

    def __init__(self, model: Any, call: WholeCall, form: Form, temperature: float) -> None:
        self.head = model.get_output_embeddings()
        self.scores: Any = None
        self._model = model
        self._call = call
        self._form = form
        self._temperature = temperature
        self._own: list[Tensor] = []
        if not isinstance(self.head.forward, _ScoresLabels):
            _ScoresLabels(self.head)

    def standing_in(self) -> Any:
        return _setting(self._model, "_loss_function", _loss)

    def _targets_on_host(self) -> Ints:
        return self._call.shard.structure.on_host.of(self._call.targets)

    def _check_targets(self) -> None:
        """Every rank checks the whole batch's, so that all of them raise."""
        targets, shape = self._targets_on_host(), tuple(self._call.shard.structure.shape)
        if targets.shape[:2] != shape:
            raise ValueError(f"labels must be {shape}, one for each token")
        unknown = targets[(targets != IGNORED) & ((targets < 0) | (targets >= self._form.vocabulary))]
        if len(unknown):
            raise ValueError(
                f"labels must be below the vocabulary's {self._form.vocabulary} tokens, or {IGNORED} to leave a "
                f"token out; got {unknown[0]}"
            )

    @untraced
    def project(self, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        self._check_targets()
        layer = OutputLayer(forward, self._form.vocabulary, self._form.scale, self._form.softcap, self._temperature)
        weights = [weight for weight in self.head.parameters() if weight.requires_grad]
        own, no_logits = log_probs.score(layer, weights, hidden, self._call.shard.own_part_on_host(self._call.targets))
        self._own.append(own)
        return no_logits

    def loss(self, no_logits: Tensor, count: Any) -> Tensor:
        if len(self._own) != 1 or self.scores is not None:
            raise NotImplementedError("the model uses its output layer more than once; pass skip_logits=False")
        self.scores = self._call.shard.sharding.unshard(self._own[0] + no_logits.sum(), 1)
        count = int((self._targets_on_host() != IGNORED).sum()) if count is None else count
        return -self.scores.sum() / (count.to(self.scores.device) if isinstance(count, Tensor) else count)


@untraced
def _loss(logits: Tensor, labels: Tensor, vocab_size: int, num_items_in_batch: Any = None, **keywords: Any) -> Tensor:
    call: Any = current_shard()
    return call.scorer.loss(logits, num_items_in_batch)


class _ScoresLabels(Forward):
    """It stays on the output layer, where FSDP's hooks have gathered the weights."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        scorer = getattr(current_shard(), "scorer", None)
        if scorer is None or scorer.head is not self.module:
            return self.__wrapped__(*arguments, **keywords)
        return scorer.project(self.__wrapped__, *arguments, **keywords)
