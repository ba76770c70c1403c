"""The training example: the same losses under any split, and from the built wheel."""

import os
import shutil
import zipfile

import pytest

from conftest import ROOT
from support.commands import run
from support.training import FLAGS, losses, train_on


@pytest.fixture(scope="module")
def alone(ranks, tmp_path_factory):
    curve = train_on(ranks(1), tmp_path_factory.mktemp("alone"))
    assert len(curve) == 12 and curve[-1] < curve[0] - 1
    return curve


@pytest.mark.parametrize(
    "size, flags",
    [
        (3, "--strategy p2p --layout balanced --recompute selective"),
        (2, "--strategy all_gather --layout contiguous"),
        (3, "--strategy a2a --layout zigzag"),
        (4, "--strategy a2a+p2p"),
        (2, "--cp-size 1 --recompute"),
        (8, "--cp-size 2 --tp-size 2 --recompute"),
    ],
)
@pytest.mark.long
@pytest.mark.slow
def test_any_split_gives_one_processs_losses(ranks, tmp_path, alone, size, flags):
    assert train_on(ranks(size), tmp_path, *flags.split()) == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize(
    "size, flags",
    [
        (2, "--max-tokens-per-rank 80"),
        pytest.param(4, "--cp-size 2 --max-tokens-per-rank 76 --recompute", marks=pytest.mark.long),
        pytest.param(6, "--cp-size 2", marks=pytest.mark.long),  # which leaves a replica without a document
    ],
)
@pytest.mark.slow
def test_a_packed_step_gives_one_processs_losses(ranks, tmp_path, alone, size, flags):
    assert train_on(ranks(size), tmp_path, "--pack-step", *flags.split()) == pytest.approx(alone, abs=1e-4)


@pytest.mark.slow
def test_a_hybrid_model_gives_one_processs_losses(ranks, tmp_path):
    flags = ["--layers", "2", "--attention-every", "2", "--steps", "6"]
    want = train_on(ranks(1), tmp_path, *flags)
    assert want[-1] < want[0]
    assert train_on(ranks(3), tmp_path, *flags, "--recompute", "selective") == pytest.approx(want, abs=1e-4)


@pytest.mark.slow
def test_training_in_fp8_stays_close(ranks, tmp_path, alone):
    curve = train_on(ranks(2), tmp_path, "--fp8", "--recompute")
    assert curve == pytest.approx(alone, rel=0.02) and curve != pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--cp-size 3", "must divide the 2 ranks"),
        ("--cp-size 1 --batch-size 3", "2 replicas"),
        ("--pack-step --max-tokens-per-rank 5", "the 2 ranks hold only 10"),
    ],
)
def test_a_split_that_does_not_fit_is_refused(ranks, tmp_path, flags, message):
    assert message in train_on(ranks(2), tmp_path, *flags.split())


@pytest.mark.gpu
def test_training_on_a_gpu(tmp_path):
    flags = *FLAGS, "--log", tmp_path / "log", "--dropout", 0.1, "--checkpoint-dir", tmp_path
    assert "cuda in bfloat16" in run(ROOT / "examples" / "train.py", *flags, "--steps", 6)
    assert "resumed" in run(ROOT / "examples" / "train.py", *flags)
    curve = losses(tmp_path / "log")
    assert curve[-1] < curve[0] - 1


@pytest.mark.slow
@pytest.mark.long
def test_the_wheel_runs_the_example_outside_the_checkout(tmp_path, alone):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run("-c", "from setuptools.build_meta import build_wheel; build_wheel('..')", cwd=source)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        packed = {name for name in archive.namelist() if name.endswith(".py")}
    roots = (ROOT, "cpattn"), (ROOT / "kernels", "cpattn_kernels")
    assert packed == {path.relative_to(root).as_posix() for root, name in roots for path in (root / name).rglob("*.py")}
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = "from importlib.util import find_spec; print(find_spec('cpattn').origin)"
    assert str(tmp_path / "site") in run("-c", where, **outside)
    command = "-m", "cpattn.cli.launch", 2, "--", source / "examples" / "train.py", *FLAGS, "--device", "cpu"
    assert "tokens/s" in run(*command, "--log", "logs/losses.jsonl", **outside)
    assert losses(tmp_path / "logs" / "losses.jsonl") == pytest.approx(alone, abs=1e-4)
