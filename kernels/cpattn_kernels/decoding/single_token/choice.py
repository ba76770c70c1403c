"""Which decoder serves a call. Triton's is tried against the reference before its first use."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ...dispatch import selfcheck
from ...kernel import Request
from ...reference import dense_attention
from ...runtime import fallback
from ...runtime.caches import cached
from ...scores import Scores
from .cpu import CpuDecoder
from .interface import TokenDecoder, Work
from .tables import DeviceTables, HeldPages, Token
from .triton import TritonDecoder

_PAGE_SIZE, _POOL_PAGES, _WINDOW = 16, (2, 0, 3), 30
_POSITION = 40


@dataclass
class _OneToken:
    device: torch.device
    page_size: int
    rows: list[Token | None] | None

    def on_device(self) -> DeviceTables:
        tables = DeviceTables(1, len(_POOL_PAGES), self.page_size, self.device)
        tables.write(self.rows)
        return tables


def _mismatch(request: Request) -> str | None:
    """Decode one token over scattered pages, under a window."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(1, rows, heads, dim, generator=generator, device="cpu").to(request.dtype)
        for rows, heads, dim in ((1, 4, request.qk_dim), (64, 2, request.qk_dim), (64, 2, request.v_dim))
    )
    pages = HeldPages()
    for number, pool_page in enumerate(_POOL_PAGES):
        pages.append(number, pool_page)
    pool_rows = [page * _PAGE_SIZE + offset for page in _POOL_PAGES for offset in range(_PAGE_SIZE)]
    seen, own_row = pool_rows[_POSITION - _WINDOW : _POSITION + 1], pool_rows[_POSITION]
    scale, visible = request.qk_dim**-0.5, torch.ones((), dtype=torch.bool, device="cpu")
    exact, rounded = (
        dense_attention(q.to(dtype), k[:, seen].to(dtype), v[:, seen].to(dtype), visible, scale)[0].double()
        for dtype in (torch.float64, request.dtype)
    )
    new_k, new_v = k[:, [own_row]], v[:, [own_row]]
    k[:, own_row], v[:, own_row] = 0, 0
    tables = _OneToken(request.device, _PAGE_SIZE, [Token(0, _POSITION, _POSITION, own_row, pages)])
    q, new_k, new_v, k, v = (x.to(request.device) for x in (q, new_k, new_v, k, v))
    out = TritonDecoder().whole(Work(q, new_k, new_v, k, v, tables, False, _WINDOW, Scores(scale)), None)
    if not (torch.equal(k[:, [own_row]], new_k) and torch.equal(v[:, [own_row]], new_v)):
        return "it did not store the new token"
    return selfcheck.compare("out", out.cpu().double(), exact, rounded)


@cached(64)
def decoder_for(backend: str, request: Request) -> TokenDecoder | None:
    """The decoder that goes with a backend, or `None` if the step must take the general path."""
    if "softcap" in request.features:
        return None
    if backend == "cpu":
        is_plain = request.qk_dim == request.v_dim and not request.features & {"alibi", "max logit"}
        return CpuDecoder() if is_plain else None
    if backend != "triton":
        return None
    if request.device.type == "meta":
        return TritonDecoder()
    reason = fallback.reason_to_drop("its decoding kernel", request.device, lambda: _mismatch(request))
    return TritonDecoder() if reason is None else None
