"""Rules of the source. `lint-imports` holds the order of the layers."""

import ast
import gc
import weakref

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


def test_every_bounded_cache_is_known_to_clear_caches():
    users = {path.name for path in SOURCES if "lru_cache(maxsize=" in path.read_text().replace("maxsize=None", "")}
    assert users <= {"caches.py", "blocks.py"}  # the second holds only Triton's constants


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
