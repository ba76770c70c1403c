"""Rules of the source. `lint-imports` holds the order of the layers."""

import ast
import gc
import re
import weakref

import pytest
import torch

import cpattn
from conftest import ROOT
from cpattn.planning.blocks import local_block
from cpattn_kernels.runtime import uploads

SOURCES = [path for folder in ("cpattn", "kernels", "examples", "benchmarks") for path in (ROOT / folder).rglob("*.py")]


def private_names(path):
    """Those that a module defines, and those that it reads as attributes or imports."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = getattr(node.value, "id", None) == "self"  # or its base class's
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used.update(alias.name for alias in node.names)
    return [{name for name in names if name[:1] == "_" and name[:2] != "__"} for names in (defined, used)]


def test_no_module_uses_anothers_private_name():
    names = {path: private_names(path) for path in SOURCES}
    ours = set().union(*(defined for defined, _ in names.values())) - {
        "_replace",
        "_make",
        "_fields",
    }  # a named tuple's
    borrowed = {str(path): (used - defined) & ours for path, (defined, used) in names.items()}
    assert {path: found for path, found in borrowed.items() if found} == {}


# What outlives `clear_caches`, and why it may. None of these holds a plan or a table.
KEPT = {
    "facts of the process": "capability multiprocessors is_installed find _planner_version _key _parameters",
    "constants": "constants _shared_layout _no_total _no_random_state",
    "what has been tried or said": "_has_the_formula _passed _check _WARNED _PACKED_JOBS sizes_made",
    "entries that end with their owner": "_EXCHANGED _STATES _LIVE _users",
    "what a CUDA graph may still read": "_KEPT_FOR_GRAPHS",
    "a group that is not yet safe to free": "_KEPT_UNTIL_EXIT",
    "small records, up to a limit": "_DESCRIPTORS _SPANS",
    "the means of clearing": "_CLEARERS cached",
}


def caches_in(source):
    """The names of a module's memoised functions and empty containers, but for those that `clear_caches` empties."""
    tree, found = ast.parse(source), set()
    memoisers = {"cache", "lru_cache"}
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module == "functools")
    local_names = {alias.asname or alias.name for node in imports for alias in node.names if alias.name in memoisers}

    def memoises(node):
        if isinstance(node, ast.Attribute):
            return node.attr in memoisers and getattr(node.value, "id", None) == "functools"
        return isinstance(node, ast.Name) and node.id in local_names

    def is_container(node):
        if isinstance(node, ast.Call):
            kind = ast.unparse(node.func)
            is_empty = not node.args or kind.endswith("defaultdict")
            return is_empty and bool(re.search(r"([dD]ict(ionary)?|\bset|Set|list|deque|Counter)$", kind))
        return isinstance(node, ast.Dict | ast.List) and ast.unparse(node) in ("{}", "[]")

    members = [member for node in tree.body if isinstance(node, ast.ClassDef) for member in node.body]
    for node in [*(node for node in tree.body if not isinstance(node, ast.ClassDef)), *members]:
        if isinstance(node, ast.FunctionDef) and any(map(memoises, ast.walk(node))):
            found.add(node.name)
        value = node.value if isinstance(node, ast.Assign | ast.AnnAssign) else None
        if value is not None and (is_container(value) or any(map(memoises, ast.walk(value)))):
            found.add(ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target))
    return {name for name in found if f"on_clear({name}.clear)" not in source}


@pytest.mark.parametrize(
    "source",
    [
        "from functools import lru_cache\n@lru_cache(8)\ndef kept(): ...",
        "from functools import lru_cache\n@lru_cache\ndef kept(): ...",
        "from functools import cache as remembered\nkept = remembered(len)",
        "import functools\nclass Plan:\n    @functools.cache\n    def kept(self): ...",
        "kept: dict[int, int] = {}",
        "class Plan:\n    kept = collections.defaultdict(list)",
        "kept = WeakValueDictionary()\nother = set()\non_clear(other.clear)",
    ],
)
def test_every_spelling_of_a_cache_is_found(source):
    assert caches_in(source) == {"kept"}


def test_every_cache_is_known_to_clear_caches_or_has_a_reason():
    library = [path for path in SOURCES if path.relative_to(ROOT).parts[0] in ("cpattn", "kernels")]
    found = set().union(*(caches_in(path.read_text()) for path in library))
    assert found == {name for names in KEPT.values() for name in names.split()}


def test_clear_caches_frees_plans_and_device_tables():
    def step():
        mask = cpattn.Mask(causal=True, bottom_right=True, cu_seqlens=[0, 3, 9], cu_seqlens_kv=[0, 5, 9])
        sharding = cpattn.ContextParallel().sharding(9, mask=mask)
        x = sharding.shard_batch(torch.arange(9)).tokens.float().view(9, 1, 1)
        out = cpattn.attention(x, x, x, mask, sharding, alibi_slopes=torch.ones(1))
        return out, weakref.ref(local_block(mask, 9, 9))

    cpattn.clear_caches()
    gc.collect()
    tables_before = len(uploads._LIVE)
    first, block = step()
    assert block() is not None and len(uploads._LIVE) > tables_before
    cpattn.clear_caches()
    gc.collect()
    assert block() is None and len(uploads._LIVE) == tables_before
    assert torch.equal(step()[0], first)
