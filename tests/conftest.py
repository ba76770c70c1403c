import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from support import flash_models
from support.pool import Pool, preload

ROOT = Path(__file__).parent.parent
# Subprocesses import this checkout, installed or not.
_PATHS = str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))
# No test may see what `cpattn tune` has stored on this machine.
_EMPTY_CACHE = tempfile.TemporaryDirectory()
os.environ["CPATTN_CACHE_DIR"] = _EMPTY_CACHE.name
torch.set_num_threads(1)
STACKS = {
    "test_huggingface.py": "transformers.models.llama.modeling_llama",
    "test_heads.py": "transformers.models.llama.modeling_llama",
    "test_whole_sequence.py": "transformers.models.llama.modeling_llama",
    "test_parallelize.py": "transformers.models.llama.modeling_llama",
    "test_hybrid_models.py": "transformers.models.qwen3_5.modeling_qwen3_5",
    "test_vision_models.py": "transformers.models.qwen3_vl.modeling_qwen3_vl",
    "test_trainers.py": "trl.trainer.sft_trainer",
    "test_trainer_settings.py": "trl.trainer.sft_trainer",
    "test_megatron.py": "megatron.core.models.gpt",
}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if {"with_triton", "on_pretend_gpu"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish(session):
    if not torch.cuda.is_available():  # the stacks may start CUDA, which does not survive a fork
        files = {item.path.name for item in session.items}
        preload([module for file, module in STACKS.items() if file in files])


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a pool of `n` long-lived ranks."""
    pools = {}

    def get(size, device="cpu"):
        return pools.setdefault((size, device), Pool(size, device))

    yield get
    for pool in pools.values():
        pool.close()


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def with_triton(request, ranks):
    """`with_triton(n, function, ...)` runs `function(device, ...)` on `n` ranks that can run Triton."""
    if not find_spec("triton"):
        pytest.skip("needs triton")
    device = "cuda" if request.param == "cuda" else "cpu"
    return lambda size, function, *arguments: ranks(size, request.param).run(function, device, *arguments)


@pytest.fixture
def on_pretend_gpu(ranks):
    """`on_pretend_gpu(n, function, ...)` runs `function(...)` on `n` ranks that can enter `pretend_gpu()`."""
    if not find_spec("triton") or not flash_models.available("flash_attn_4"):
        pytest.skip("needs triton, and scripts/fetch-flash-attn")
    return lambda size, *arguments, **keywords: ranks(size, "interpreter").run(*arguments, **keywords)
