"""Finding the ranks that never reached a call, from what each leaves in the group's store."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from torch.distributed import Store

_GRACE = 1.0  # seconds; a death is noticed at once, when the living may be only a little late
_PATIENCE = 3.0  # for the store, whose host may be the one that is gone


def note(store: Store, rank: int, count: int) -> None:
    with suppress(RuntimeError):  # the transfers will tell whether the job can go on
        store.set(f"cpattn/calls/{rank}", str(count))


def missing(store: Store, ranks: Sequence[int], count: int) -> list[int]:
    """Those of `ranks` that have made fewer than `count` calls. Empty if the store does not answer."""
    answer: list[int] = []

    def behind(rank: int) -> bool:
        key = f"cpattn/calls/{rank}"
        return (int(store.get(key)) if store.check([key]) else 0) < count

    def ask() -> None:
        with suppress(RuntimeError):
            deadline = time.monotonic() + _GRACE
            late = list(filter(behind, ranks))
            while len(late) > 1 and time.monotonic() < deadline:
                time.sleep(0.05)
                late = list(filter(behind, late))
            answer.extend(late)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    return list(answer)


def all_reach(store: Store, point: str, ranks: int, timeout: timedelta | None) -> bool:
    """Whether all ranks come to `point` in time. Unlike a collective, the wait cannot pair with another transfer."""
    count, everyone = f"cpattn/reached/{point}/count", f"cpattn/reached/{point}/everyone"
    try:
        if store.add(count, 1) == ranks:
            store.set(everyone, "")
        if timeout is None:  # then it is the store's own
            store.wait([everyone])
        else:
            store.wait([everyone], timeout)
    except RuntimeError:
        return False
    return True
