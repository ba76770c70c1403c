"""Opening an `InferenceParams` that release c63dde9 pickled. It held the store's state itself."""

from __future__ import annotations

from typing import Any

from .pages import Step
from .store import KeyFormat, Store


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    table, step, layers, home = (state.pop(name) for name in ("_table", "_step", "_layers", "_home"))
    key_format = KeyFormat(state["dtype"], state["num_heads_kv"], state["head_dim_k"], state["head_dim_v"])
    store = Store(table, key_format, state["max_batch_size"], state["max_sequence_length"])
    if step is not None:
        step = Step(step.number, step.page_size, list(table.sequences.values()), step.past.tolist(), step.new.tolist())
    store.go_on_from(layers, step, *home or (None, None))
    return state | {"_store": store}
