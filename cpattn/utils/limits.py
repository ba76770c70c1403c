"""The largest problems that cpattn takes. docs/performance.md says what planning costs at these sizes."""

_MOST = {"tokens": 2**27, "documents": 2**20, "bands": 2**20, "ranks": 4096}
_MOST |= {"tokens in a group": 2**14, "chosen keys": 2**20}
_CURES = {
    "tokens": "split the batch into shorter rows",
    "documents": "split the batch into several calls",
    "bands": "order the tokens so that neighbouring queries see neighbouring keys",
    "ranks": "use the others for data or tensor parallelism",
    "tokens in a group": "use smaller groups",
    "chosen keys": "use attention, which takes all keys",
}


def check(name: str, count: int, kind: str, *, or_more: bool = False) -> int:
    """With `or_more`, the counting has not come to its end."""
    if count > _MOST[kind]:
        counted = f"{count:,} {kind}{' or more' if or_more else ''}"
        raise ValueError(f"{name} means {counted}, past cpattn's limit of {_MOST[kind]:,}; {_CURES[kind]}")
    return count
