"""`cpattn tune`, the file that it stores, and how dispatch follows that file."""

import json
import os
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cpattn
from cpattn import Mask
from cpattn.cli import links, main
from cpattn.cli.tune import cluster, trials
from cpattn.cli.tune.child import Child, Lost, Raised
from cpattn.cli.tune.search import Search
from cpattn.distributed.comm import Group
from cpattn.planning.hardware import rates
from cpattn.planning.hardware.machine import MACHINES, measured
from cpattn_kernels.backends.cpu import Cpu
from cpattn_kernels.backends.hopper import Hopper
from cpattn_kernels.dispatch import dispatcher, tuning
from cpattn_kernels.dispatch.tuning import Results, Timing
from cpattn_kernels.kernel import Request
from support import cases, cudnn_model, flash_models
from support.cases import Case

CPU = Request(torch.device("cpu"), torch.float32, 8, 8)
H100 = Request(torch.device("meta"), torch.bfloat16, 128, 128)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CPATTN_CACHE_DIR", str(tmp_path / "cache"))
    flash_models.forget_choices()
    yield tmp_path / "cache"
    flash_models.forget_choices()


def store(request, results):
    file = tuning.save(request.device, {tuning.shape(request): results})
    flash_models.forget_choices()
    return file


@pytest.mark.slow
@pytest.mark.long
def test_tune_stores_a_ranking_that_doctor_shows_and_does_not_measure_twice(capsys):
    command = ["tune", "--device", "cpu", "--dim", "8", "--seq-len", "64"]
    main(command)
    printed = capsys.readouterr()
    assert "window backward" in printed.out and "job/s" in printed.err
    ranking = tuning.results_for(CPU).rankings["packed backward"]
    assert {timing.backend for timing in ranking} == {"cpu", "unfused", "tiled"}
    assert [timing.milliseconds for timing in ranking] == sorted(timing.milliseconds for timing in ranking)
    main(["doctor", "--device", "cpu", "--dim", "8"])
    assert f"packed backward    {ranking[0].backend}: the fastest of 3" in capsys.readouterr().out
    with mock.patch.object(Child, "call", side_effect=AssertionError):
        main(command)
        assert "already tuned" in capsys.readouterr().out
        with mock.patch.dict(os.environ, LOCAL_RANK="1"):
            main([*command, "--force"])


def measure_links():
    with cases.on_nodes([0, 1, 0, 0]):
        return links.measure(Group.world(), torch.device("cpu"))


def test_all_ranks_measure_the_same_links_on_uneven_nodes(ranks):
    first, *others = ranks(4).run(measure_links)
    assert others == [first] * 3 and first.ranks_per_node == 3
    assert [name for name, rate in first._asdict().items() if rate <= 0] == ["flops", "host_launch"]  # no link's


def test_a_folder_that_cannot_be_written_is_refused_before_any_trial(folder):
    folder.write_text("a file")
    with pytest.raises(SystemExit, match=r"cannot write to .* set CPATTN_CACHE_DIR"):
        main(["tune", "--device", "cpu"])


@pytest.mark.slow
def test_the_child_survives_errors_exits_and_hangs():
    with Child(timeout=60) as child:
        first = child.call(os.getpid)
        with pytest.raises(Raised, match="ValueError"):
            child.call(int, "x")
        with pytest.raises(Lost, match="ended with status 3"):
            child.call(os._exit, 3)
        last = child.call(os.getpid)
        child._timeout = 0.2
        with pytest.raises(Lost, match=r"no result in 0\.2 s"):
            child.call(time.sleep, 600)
    assert first != last and not os.path.exists(f"/proc/{last}")


def test_forward_and_backward_of_each_kind_of_work_follow_their_own_ranking():
    store(CPU, Results({"packed forward": [Timing("tiled", {}, 1)], "packed backward": [Timing("unfused", {}, 1)]}))
    with mock.patch.multiple(Cpu, call_forward=mock.DEFAULT, call_backward=mock.DEFAULT) as cpu:
        case = Case(mask=Mask(cu_seqlens=[0, 9, 24]), dtype=torch.float32)
        cases.assert_matches(case, cases.local(case))
    assert not cpu["call_forward"].called and not cpu["call_backward"].called
    names = [dispatcher.choose(CPU.for_job(*job)).name for job in (("packed", "backward"), ("window", "backward"))]
    assert names == ["unfused", "cpu"]
    assert dispatcher.choose(CPU.for_job("packed", "forward")._replace(qk_dim=16)).name == "cpu"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[: len(text) // 2],
        lambda text: b"\xff\xfe\x00" + text,
        lambda text: b"[]",
        lambda text: text.replace(b'"milliseconds": 1', b'"milliseconds": 2'),
        lambda text: text.replace(torch.__version__.encode(), b"1.0"),
    ],
)
def test_a_damaged_or_stale_file_means_the_built_in_order(damage):
    file = store(CPU, Results({"dense forward": [Timing("tiled", {}, 1)]}))
    assert dispatcher.choose(CPU).name == "tiled"
    file.write_bytes(damage(file.read_bytes()))
    flash_models.forget_choices()
    assert dispatcher.choose(CPU).name == "cpu" and str(file) in tuning.load(CPU.device).problem


@pytest.mark.parametrize("source", ["hopper/backward.py", "triton/walk.py", "backends/triton.py", "runtime/records.py"])
def test_results_do_not_outlive_a_change_to_our_kernels(source):
    store(CPU, Results({"dense forward": [Timing("tiled", {}, 1)]}))
    read = Path.read_bytes
    try:
        with mock.patch.object(Path, "read_bytes", lambda file: read(file) + b"#" * file.match(source)):
            tuning._key.cache_clear()
            assert dispatcher.choose(CPU).name == "cpu" and "other versions" in tuning.load(CPU.device).problem
    finally:
        tuning._key.cache_clear()


def test_a_file_that_an_editor_saved_again_still_counts():
    file = store(CPU, Results({"dense forward": [Timing("tiled", {}, 1)]}))
    file.write_bytes(json.dumps(json.loads(file.read_text()), indent=4).replace("\n", "\r\n").encode("utf-8-sig"))
    assert dispatcher.choose(CPU).name == "tiled"


def search_an_h100(fault=lambda function, name, settings: None, groups=(4,)):
    """With made-up times. Turns cost `hopper` time, and three stages gain some in backward."""
    checked = []

    def call(function, name, settings, request, *size):
        fault(function, name, settings)
        if function is trials.check:
            return checked.append((name, settings, *request.groups))
        gain = (settings.get("take_turns") is False) + (settings.get("stages") == 3 and request.direction == "backward")
        return {"hopper": 10 - gain, "triton": 20}.get(name, 90)

    *_, results = Search(H100._replace(groups=groups), trials.Size(64, 2, 1), call).run()
    store(H100, results)
    return checked


def test_hopper_is_chosen_with_its_best_settings_once_they_have_passed():
    checked = search_an_h100()
    forward, backward = (dispatcher.choose(H100.for_job("packed", direction)) for direction in ("forward", "backward"))
    assert (forward, backward) == (Hopper(take_turns=False), Hopper(stages=3))
    assert ("hopper", {"take_turns": False}, 4) in checked and ("hopper", {"stages": 3}, 4) in checked
    deterministic = H100._replace(features=frozenset(["determinism", "deterministic backward"]), direction="backward")
    assert dispatcher.choose(deterministic).name == "triton"
    assert dispatcher.choose(H100._replace(dtype=torch.float16)).name != "hopper"


def test_hopper_is_chosen_only_for_the_group_sizes_that_it_has_passed():
    checked = search_an_h100(groups=(1, 7))
    assert {("hopper", 1), ("hopper", 7)} <= {(name, group) for name, settings, group in checked if settings}
    assert dispatcher.choose(H100._replace(groups=(7,))).name == "hopper"
    assert "--dim 128 --group 7 8` has passed it" in dispatcher.refusal("hopper", H100._replace(groups=(7, 8)))


def test_a_backend_that_hangs_under_any_setting_is_out_but_tiles_that_do_not_fit_are_only_skipped():
    def fault(function, name, settings):
        if name == "hopper" and settings.get("persistent") is False:
            raise Lost("it gave no result in 180 s")
        if name == "triton" and settings:
            raise Raised("it raised OutOfResources: shared memory")

    search_an_h100(fault)
    assert dispatcher.choose(H100).name == "triton"
    refusal = dispatcher.refusal("hopper", H100)
    assert refusal.startswith("it failed in `cpattn tune`: it gave no result in 180 s") and "--force" in refusal


def test_a_run_whose_trials_all_time_out_stores_nothing():
    with (
        mock.patch.object(Child, "call", side_effect=Lost("it gave no result in 1 s")),
        pytest.raises(SystemExit, match=r"not stored: it gave no result in 1 s\. Pass a longer --timeout"),
    ):
        main(["tune", "--device", "cpu", "--dim", "8"])
    assert tuning.results_for(CPU) is None and dispatcher.choose(CPU).name == "cpu"


@pytest.mark.slow
def test_the_tuners_check_catches_a_wrong_gradient():
    with mock.patch.object(Cpu, "backward"), pytest.raises(trials.Wrong, match="its dq is off"):
        trials.check("cpu", {}, CPU)


@pytest.mark.filterwarnings("ignore:cpattn dropped backend .torch_flash")  # which is not modelled here
def test_cudnn_keeps_fixed_shapes_and_gives_up_changing_ones():
    def reaches_cudnn(length):
        cudnn_model.CALLS.clear()
        x = torch.ones(length, 1, 8).bfloat16()
        cpattn.attention(x, x, x)
        return (length, length, False) in cudnn_model.CALLS

    with flash_models.modelled("cudnn"):
        assert [reaches_cudnn(length) for length in (10, 11, 12, 13, 14, 10)] == [True] * 3 + [False] * 2 + [True]
        assert any(reaches_cudnn(13) for _ in range(1024))  # a length that keeps coming back


def tuned_machine(folder):
    with (
        mock.patch.dict(os.environ, CPATTN_CACHE_DIR=f"{folder}/{dist.get_rank()}"),
        mock.patch.object(cluster.launch, "joined", lambda device_type: nullcontext(torch.device("cpu"))),
    ):
        cluster.tune("cpu", trials.Size(64, 2, 1), torch.float32, 8)
        group = Group.named(dist.new_group().group_name, None)
        return rates.load("cpu"), group.meet(torch.device("cpu")).machine


@pytest.mark.slow
def test_the_hosts_rates_are_measured_and_reach_the_model(ranks, tmp_path):
    (found, machine), (_, other_machine) = ranks(2).run(tuned_machine, str(tmp_path))
    assert machine == other_machine and min(found.host_message, found.host_collective, found.host_launch) > 0
    on_host = machine.host_message, machine.host_collective, machine.host_launch
    assert on_host == (found.host_message / 1e9, found.host_collective / 1e9, found.host_launch / 1e9)


def test_rates_without_the_hosts_still_load(tmp_path, monkeypatch):
    monkeypatch.setenv("CPATTN_CACHE_DIR", str(tmp_path))
    rates.path("cuda").write_text('{"flops": 5, "node_bandwidth": 7, "node_latency": 9, "ranks_per_node": 0}')
    machine = measured(MACHINES["h100"], rates.load("cuda"))
    assert (machine.flops, machine.host_message) == (5, MACHINES["h100"].host_message)
