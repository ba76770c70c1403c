"""Nothing released breaks: `tests/data` has the interface and the stored values of each release."""

import copy
import gzip
import json
import pickle
import warnings
from importlib.util import find_spec

import pytest
import torch

import cpattn
from conftest import ROOT
from support import released, stored
from support.hf_models import assert_mean_is, loss_and_gradients

DATA = ROOT / "tests" / "data" / "format-1"
RELEASES = {"c63dde9": DATA, "53f05df": DATA.with_name("53f05df")}
INTERFACES = [json.loads((folder / "interface.json").read_text()) for folder in RELEASES.values()]
STACKS = {"cpattn.integrations.huggingface": "transformers", "cpattn.integrations.megatron": "megatron"}
each_release = pytest.mark.parametrize("release", RELEASES)


@pytest.mark.parametrize("package", ["cpattn", *(pytest.param(name, marks=pytest.mark.slow) for name in STACKS)])
def test_every_public_name_keeps_its_arguments(package):
    if not find_spec(STACKS.get(package, "cpattn")):
        pytest.skip(f"needs {STACKS[package]}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Megatron's, of what is not installed
        now = released.signatures(package)
    for name, parameters in (item for interface in INTERFACES for item in interface[package].items()):
        assert name in now
        added = [each for each in now[name] or [] if each not in parameters]
        assert [each for each in now[name] or [] if each not in added] == (parameters or []), name
        assert all("=" in each for each in added), name
        positional = [each for each in parameters or [] if each.startswith("POSITIONAL")]
        assert (now[name] or [])[: len(positional)] == positional, name


def test_every_command_keeps_its_flags():
    for command, flags in (item for interface in INTERFACES for item in interface["flags"].items()):
        assert flags and set(flags) <= set(released.flags(command))


@each_release
def test_pickled_masks_layouts_and_recipes_load(release):
    loaded = pickle.loads((RELEASES[release] / "values.pickle").read_bytes())
    assert loaded == released.values() == pickle.loads(pickle.dumps(loaded))
    assert repr(loaded["masks"][3]) == "Mask(causal=True, documents=(((0, 5),), ((3, 8), (9, 20))), prefix=(1, 0, 4))"
    assert loaded["layouts"][0].positions(2).tolist() == list(range(14, 20))


@each_release
def test_a_state_dict_loads(release):
    saved, modules = torch.load(RELEASES[release] / "state.pt"), released.modules()
    for weight in modules.parameters():
        torch.nn.init.zeros_(weight)
    modules["attention"].amax_history = None
    modules.load_state_dict(saved["state"])
    torch.testing.assert_close(modules.state_dict(), saved["state"], rtol=0, atol=0)
    torch.testing.assert_close(released.results_of(modules), saved["results"])


@each_release
def test_whole_modules_and_shardings_load(release):
    loaded = torch.load(RELEASES[release] / "objects.pt", weights_only=False)
    torch.testing.assert_close(
        released.results_of(loaded["modules"]), torch.load(RELEASES[release] / "state.pt")["results"]
    )
    x = torch.randn(6, 1, 4)
    for sharding in (loaded["sharding"], pickle.loads(pickle.dumps(loaded["sharding"]))):
        torch.testing.assert_close(sharding.shard_batch(torch.arange(6)), loaded["batch"])
        torch.testing.assert_close(cpattn.attention(x, x, x, None, sharding), cpattn.reference_attention(x, x, x))
    assert loaded["cp"].sharding(6).positions.tolist() == list(range(6))


def own_pickles(release, name):
    path = RELEASES[release] / f"rank-{torch.distributed.get_rank()}.pickle.gz"
    return pickle.loads(gzip.decompress(path.read_bytes()))[name]


def check_caches(release):
    for (kind, calls), content in own_pickles(release, "caches").items():
        loaded, fresh = pickle.loads(content), stored.new_cache(kind)
        for step, new in enumerate(stored.STEPS):
            fresh.pre_step(new)
            want = stored.attend(fresh, step)
            if calls <= 2 * step:
                loaded.pre_step(new)
            if calls <= 2 * step + 1:
                torch.testing.assert_close(stored.attend(loaded, step), want)
        assert loaded.sequences == fresh.sequences
        torch.testing.assert_close(pickle.loads(pickle.dumps(loaded)).gather(1), fresh.gather(1))


@each_release
def test_a_cache_goes_on_from_any_point(ranks, release):
    ranks(2).run(check_caches, release)


def check_models(release):
    from cpattn.integrations import huggingface

    batch = {"input_ids": stored.TOKENS, "labels": stored.TOKENS}
    for route, content in own_pickles(release, "models").items():
        model = pickle.loads(content)
        plain = type(model)(copy.deepcopy(model.config))
        plain.set_attn_implementation("eager")
        plain.load_state_dict(model.state_dict())
        want = loss_and_gradients(plain, batch)
        own = huggingface.shard_batch(batch, cpattn.ContextParallel()) if route == "enable" else batch
        for _ in range(2):
            assert_mean_is(loss_and_gradients(model, own), want)
            torch.testing.assert_close(model(stored.TOKENS).logits, plain(stored.TOKENS).logits)
            model = pickle.loads(pickle.dumps(model))


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("transformers"), reason="needs the huggingface extra")
@each_release
def test_a_prepared_model_that_was_pickled_whole_trains(ranks, release):
    ranks(2).run(check_models, release)


def check_trees_and_plans():
    assert pickle.loads(own_pickles("53f05df", "values")) == stored.irregular_values()
    tree, sharding = pickle.loads(own_pickles("53f05df", "tree and plan"))
    torch.testing.assert_close(tree.shard(sharding), cpattn.PrefixTree(stored.SEQUENCES).shard(sharding))
    x = torch.linspace(-1, 1, 24).view(1, 6, 1, 4)
    out = cpattn.attention(*[sharding.shard(x, 1)] * 3, tree.mask, sharding)
    torch.testing.assert_close(sharding.unshard(out, 1), cpattn.reference_attention(x, x, x, tree.mask))


def test_trees_functions_and_plans_load(ranks):
    ranks(2).run(check_trees_and_plans)
