"""Nothing released breaks: `tests/data/format-1` has the interface and stored values of the first release."""

import json
import pickle
import warnings
from importlib.util import find_spec

import pytest
import torch

import cpattn
from conftest import ROOT
from support import released

DATA = ROOT / "tests" / "data" / "format-1"
INTERFACE = json.loads((DATA / "interface.json").read_text())
STACKS = {"cpattn.integrations.huggingface": "transformers", "cpattn.integrations.megatron": "megatron"}


@pytest.mark.parametrize("package", ["cpattn", *(pytest.param(name, marks=pytest.mark.slow) for name in STACKS)])
def test_every_public_name_keeps_its_arguments(package):
    if not find_spec(STACKS.get(package, "cpattn")):
        pytest.skip(f"needs {STACKS[package]}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Megatron's, of what is not installed
        now = released.signatures(package)
    for name, parameters in INTERFACE[package].items():
        assert name in now
        added = [each for each in now[name] or [] if each not in parameters]
        assert [each for each in now[name] or [] if each not in added] == (parameters or []), name
        assert all("=" in each for each in added), name
        positional = [each for each in parameters or [] if each.startswith("POSITIONAL")]
        assert (now[name] or [])[: len(positional)] == positional, name


def test_every_command_keeps_its_flags():
    for command, flags in INTERFACE["flags"].items():
        assert flags and set(flags) <= set(released.flags(command))


def test_pickled_masks_layouts_and_recipes_load():
    loaded = pickle.loads((DATA / "values.pickle").read_bytes())
    assert loaded == released.values() == pickle.loads(pickle.dumps(loaded))
    assert repr(loaded["masks"][3]) == "Mask(causal=True, documents=(((0, 5),), ((3, 8), (9, 20))), prefix=(1, 0, 4))"
    assert loaded["layouts"][0].positions(2).tolist() == list(range(14, 20))


def test_a_state_dict_loads():
    saved, modules = torch.load(DATA / "state.pt"), released.modules()
    for weight in modules.parameters():
        torch.nn.init.zeros_(weight)
    modules["attention"].amax_history = None
    modules.load_state_dict(saved["state"])
    torch.testing.assert_close(modules.state_dict(), saved["state"], rtol=0, atol=0)
    torch.testing.assert_close(released.results_of(modules), saved["results"])


def test_whole_modules_and_shardings_load():
    loaded = torch.load(DATA / "objects.pt", weights_only=False)
    torch.testing.assert_close(released.results_of(loaded["modules"]), torch.load(DATA / "state.pt")["results"])
    x = torch.randn(6, 1, 4)
    for sharding in (loaded["sharding"], pickle.loads(pickle.dumps(loaded["sharding"]))):
        torch.testing.assert_close(sharding.shard_batch(torch.arange(6)), loaded["batch"])
        torch.testing.assert_close(cpattn.attention(x, x, x, None, sharding), cpattn.reference_attention(x, x, x))
    assert loaded["cp"].sharding(6).positions.tolist() == list(range(6))
