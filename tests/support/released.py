"""What a release promises: its public signatures, and values that users may have stored.

Run at a release, with that checkout on PYTHONPATH, this writes them to the folder that it is given.
"""

import importlib
import inspect
import json
import pickle
import re
import sys
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import torch

import cpattn
from cpattn import Layout, Mask
from cpattn.cli import main

PACKAGES = ("cpattn", "cpattn.integrations.huggingface", "cpattn.integrations.megatron")


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [f"{each.kind.name} {each.replace(annotation=each.empty)}" for each in parameters]


def signatures(package):
    """By dotted name, the parameters of each public function and method, and `None` for any other member."""
    found, module = {}, importlib.import_module(package)
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.isclass(value):
            found[name] = _parameters(value)
            continue
        own_classes = [kind for kind in value.__mro__ if kind.__module__.startswith("cpattn")]
        for member in sorted({member for kind in own_classes for member in vars(kind)}):
            if member == "__init__" or not member.startswith("_"):
                attribute = getattr(value, member)
                found[f"{name}.{member}"] = _parameters(attribute) if inspect.isroutine(attribute) else None
    return found


def flags(command):
    with redirect_stdout(StringIO()) as text, suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"(?m)^  (--[\w-]+)", text.getvalue())))


def values():
    packed = Mask(causal=True, window=(5, 0), cu_seqlens=[0, 7, 20])
    return {
        "masks": [
            Mask(),
            packed,
            Mask(cu_seqlens=[0, 4, 20], cu_seqlens_kv=[0, 9, 20], bottom_right=True, chunk=3),
            Mask(causal=True, documents=[[(0, 5)], [(3, 8), (9, 20)]], prefix=[1, 0, 4]),
            Mask(documents=[(0, 9)], documents_kv=[(2, 20)], bands=[(0, 4, 0, 20), (4, 9, 2, 20, -1, 3)]),
        ],
        "layouts": [Layout.contiguous(20, 3), Layout.zigzag(20, 2, packed), Layout.balanced(20, 3, packed)],
        "recipes": [
            cpattn.Float8CurrentScaling(fp8_dpa=True, fp8_format="E4M3"),
            cpattn.DelayedScaling(fp8_dpa=True, margin=1, amax_history_len=3, amax_compute_algo="most_recent"),
        ],
    }


def modules():
    torch.manual_seed(0)
    attention = cpattn.DotProductAttention(2, 8, qkv_format="bshd", softmax_type="learnable").cpu()
    torch.nn.init.normal_(attention.softmax_offset)
    with cpattn.fp8_autocast(True, values()["recipes"][1]):
        attention(*torch.randn(3, 1, 6, 2, 8))
    return torch.nn.ModuleDict({"attention": attention, "multihead": cpattn.MultiheadAttention(8, 2)})


def results_of(modules):
    x = torch.linspace(-1, 1, 96).view(1, 6, 2, 8)
    return [modules["attention"](x, x, x).detach(), modules["multihead"](*[x[0]] * 3, need_weights=False)[0].detach()]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    interface = {package: signatures(package) for package in PACKAGES}
    interface["flags"] = {command: flags(command) for command in sys.argv[2:]}
    (folder / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")
    (folder / "values.pickle").write_bytes(pickle.dumps(values()))
    torch.save({"state": modules().state_dict(), "results": results_of(modules())}, folder / "state.pt")
    sharding = cpattn.ContextParallel().sharding(6, mask=Mask(cu_seqlens=[0, 2, 6]))
    whole = {"modules": modules(), "cp": cpattn.ContextParallel(), "sharding": sharding}
    torch.save(whole | {"batch": sharding.shard_batch(torch.arange(6))}, folder / "objects.pt")
