import gc
import os
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from support import flash_models
from support.pool import Pool, preload

ROOT = Path(__file__).parent.parent
# Subprocesses import this checkout, installed or not.
_PATHS = str(ROOT), str(ROOT / "kernels"), str(ROOT / "tests"), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))
# No test may see what `cpattn tune` has stored on this machine.
_EMPTY_CACHE = tempfile.TemporaryDirectory()
os.environ["CPATTN_CACHE_DIR"] = _EMPTY_CACHE.name
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made
torch.set_num_threads(1)
# With more ranks than cores, a thread of gloo that wakes up displaces the one whose lock it needs, and then spins.
# Under this policy, which all ranks inherit, a thread that wakes up waits for its turn.
with suppress(AttributeError, OSError):  # only Linux has it
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# glibc would hand each large tensor's memory back to the system, and fault it in again for the next.
for _name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"):
    os.environ.setdefault(_name, str(2**26))
_LLAMA = ["transformers.models.llama.modeling_llama", "cpattn.integrations.huggingface"]
_TRAINERS = [*_LLAMA, "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "trl.trainer.reward_trainer"]
_ONLINE = [*_LLAMA, *(f"trl.trainer.{name}_trainer" for name in ("grpo", "rloo", "kto", "distillation"))]
# What the ranks of a file import: by the server that they are forked from, and then by the file.
STACKS = {
    "compiled": {
        "test_huggingface.py": _LLAMA,
        "test_heads.py": _LLAMA,
        "test_internals.py": _LLAMA,
        "test_generate.py": [*_LLAMA, "peft"],
        "test_token_scores.py": _LLAMA,
        "test_whole_sequence.py": _LLAMA,
        "test_parallelize.py": _LLAMA,
        "test_hybrid_models.py": [*_LLAMA, "transformers.models.qwen3_5.modeling_qwen3_5"],
        "test_latent_models.py": [*_LLAMA, "transformers.models.deepseek_v3.modeling_deepseek_v3", "peft"],
        "test_sparse_models.py": [*_TRAINERS, "transformers.models.deepseek_v32.modeling_deepseek_v32"],
        "test_vision_models.py": [*_LLAMA, "transformers.models.qwen3_vl.modeling_qwen3_vl"],
        "test_trainers.py": _TRAINERS,
        "test_deepspeed.py": [*_TRAINERS, *_ONLINE, "deepspeed", "peft"],
        "test_tensor_parallelism.py": _TRAINERS,
        "test_online_trainers.py": _ONLINE,
        "test_shared_prompts.py": _TRAINERS,
        "test_trainer_settings.py": _TRAINERS,
        "test_balanced_steps.py": _TRAINERS,
        "test_balanced_models.py": [*_TRAINERS, "transformers.models.qwen3_vl.modeling_qwen3_vl"],
        "test_dropped_padding.py": _LLAMA,
        "test_megatron.py": ["megatron.core.models.gpt"],
    },
    "interpreted": {"test_huggingface_routes.py": _LLAMA},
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
        for server, by_file in STACKS.items():
            preload(server, [module for file in by_file if file in files for module in by_file[file]])
    gc.freeze()  # each collection of garbage would walk all that was imported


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
