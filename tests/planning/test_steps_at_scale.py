"""The cost model's split of a job into groups, and `cpattn plan --lengths`."""

import json

import numpy as np
import pytest

from cpattn.cli import main
from cpattn.cli.plan_step import read_lengths
from cpattn.planning.cost.step import Layer, choose_split, group_counts
from cpattn.planning.hardware.machine import MACHINES, Cluster

LAYER = Layer(heads=32, kv_heads=8, dim=128, parameters=218_000_000, element_size=2, device_type="cuda")


def split_of(lengths, ranks, limit=None):
    cluster = Cluster(tuple(rank // 8 for rank in range(ranks)), MACHINES["h100"])
    return choose_split(LAYER, lengths, lengths * (lengths + 1) // 2, cluster, limit)


def log_normal(tokens, longest):
    lengths = np.minimum(np.ceil(np.random.default_rng(0).lognormal(np.log(2048), 1.5, 10**4)), longest).astype(int)
    return lengths[: lengths.cumsum().searchsorted(tokens)]


def test_groups_are_whole_nodes_and_alike():
    assert group_counts((0,) * 8) == [1]
    assert group_counts((0, 0, 1, 1, 2, 2, 3, 3)) == [1, 2, 4]
    assert group_counts((0, 1, 2, 3)) == [1, 2]  # one rank alone is no group
    assert group_counts((0, 0, 1, 1, 2, 2)) == group_counts((0, 1, 0, 1)) == group_counts((0, 0, 1, 2)) == [1]


def test_a_large_job_is_split_into_groups_with_equal_work():
    lengths = log_normal(256 * 16_384, longest=32_768)
    split = split_of(lengths, 256)
    work = np.bincount(split.group_of, lengths * (lengths + 1) / 2 + LAYER.pairs_per_token * lengths)
    assert split.groups > 1 and split.passes == 1
    assert work.max() < 1.01 * work.mean()
    assert np.bincount(split.group_of, lengths).max() <= 1.051 * lengths.sum() / split.groups


def test_a_sample_with_most_of_the_work_keeps_the_job_together():
    assert split_of(np.append(log_normal(64 * 10_000, longest=8192), 400_000), 64).groups == 1


def test_groups_keep_the_limit_and_add_no_pass():
    lengths = log_normal(64 * 16_000, longest=16_384)
    split = split_of(lengths, 64, limit=8192)
    assert split.passes == 2
    assert np.bincount(split.pass_of * split.groups + split.group_of, lengths).max() <= 8192 * 64 // split.groups


def test_plan_compares_the_ways_to_run_a_step(tmp_path, capsys):
    (file := tmp_path / "lengths.json").write_text(json.dumps(log_normal(2**20, longest=65_536).tolist()))
    flags = ["plan", "--lengths", str(file), "--ranks", "16", "--steps", "6"]  # which reads the file more than once
    main([*flags, "--json"])
    padded, packed, one_row, auto = json.loads(capsys.readouterr().out)["rows"]
    assert padded["of_ideal"] < packed["of_ideal"] < one_row["of_ideal"] <= auto["of_ideal"] < 1
    assert padded["useful"] < packed["useful"] == 1 and padded["group_sizes"] == [4]
    main(flags)
    assert "Modelled, not measured" in capsys.readouterr().out


@pytest.mark.parametrize("content", [b"3\n40\n500", b"\xef\xbb\xbf3\r\n40\r\n\r\n500\r\n", b"[3, 40,\n 500]\n"])
def test_a_file_of_lengths_as_people_save_it(tmp_path, content):
    (file := tmp_path / "lengths").write_bytes(content)
    assert read_lengths(file).tolist() == [3, 40, 500]


@pytest.mark.parametrize(
    "content, flags, message",
    [
        (b"length\n3", [], "line 1 of .* has 'length'"),
        (b"3\n2.5", [], "line 2 of .* has '2.5'"),
        ("3".encode("utf-16"), [], "not text in UTF-8"),
        (b"\n", [], "has no lengths"),
        (b"900", ["--tokens-per-rank", "100"], "900 tokens, but with --tokens-per-rank 100"),
        (b"3", ["--window", "4"], "--window would have no effect with --lengths"),
        (None, ["--steps", "4"], "--steps would have no effect without --lengths"),
    ],
)
def test_bad_input_is_refused(tmp_path, content, flags, message):
    if content is not None:
        (tmp_path / "lengths").write_bytes(content)
        flags = [*flags, "--lengths", str(tmp_path / "lengths")]
    with pytest.raises(SystemExit, match=message):
        main(["plan", *flags])
