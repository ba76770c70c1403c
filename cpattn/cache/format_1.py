"""Opening an `InferenceParams` that release c63dde9 pickled. It held the store's state itself."""

from __future__ import annotations

from typing import Any

from .pages import PageTable, Sequence, Step
from .store import KeyFormat, Store


def _table(old: Any) -> PageTable:
    table = PageTable(old.count, old.size, old._reserve)
    table.ranks, table._free, table._steps = old.ranks, old._free, old._steps
    for slot, (name, length) in enumerate(old.lengths.items()):
        table.sequences[name] = Sequence(slot, length, old._pages[name].tolist())
    return table


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    table, step, layers, home = (state.pop(name) for name in ("_table", "_step", "_layers", "_home"))
    key_format = KeyFormat(state["dtype"], state["num_heads_kv"], state["head_dim_k"], state["head_dim_v"])
    store = Store(_table(table), key_format, state["max_batch_size"], state["max_sequence_length"])
    store.layers = layers
    store.team, store._device = home or (None, None)
    if step is not None:
        sequences = list(store.table.sequences.values())
        store._step = Step(step.number, step.page_size, sequences, step.past.tolist(), step.new.tolist())
    return state | {"_store": store}
