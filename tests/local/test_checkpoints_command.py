"""`slurmkit checkpoints`. Exports of sharded models are in test_frameworks.py."""

import json
import shutil
from pathlib import Path

import pytest
from support import slurmkit

from slurmkit.core.checkpoints import Store, fingerprint

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def store():
    store = Store(Path("my rün").absolute())
    for step in (2, 10, 30):
        checkpoint = store.begin(step)
        (file := checkpoint.path / "rank-0.pt").write_bytes(b"x" * 2000)
        store.commit(checkpoint, {file.name: fingerprint(file)}, kind="torch", world_size=4)
    return store


def listed(*options, expect=0):
    found = json.loads(slurmkit("checkpoints", "my rün", "--json", *options, expect=expect).stdout)
    return {entry["step"]: entry["problems"] or entry["verified"] for entry in found}


def test_a_list_leaves_out_a_save_under_way(store):
    (store.begin(40).path / "half").touch()
    assert listed() == {2: False, 10: False, 30: False}
    assert listed("--verify", "--step", 10) == {10: True}
    last = slurmkit("checkpoints", store.path).stdout.splitlines()[-1].split()
    assert (last[0], *last[3:]) == ("30", "2.0", "kB", "torch", "4", "committed")
    assert (store.at(40).path / "half").exists()


def test_damage_is_found_and_nothing_is_changed(store):
    (store.at(2).path / "rank-0.pt").write_bytes(b"x")
    (store.at(10).path / "rank-0.pt").write_bytes(b"y" * 2000)
    shutil.rmtree(store.at(30).path)
    by_size = {2: ["rank-0.pt has 1 bytes instead of 2000"], 10: False, 30: ["its folder is gone"]}
    assert listed(expect=1) == by_size
    assert listed("--verify", expect=1) == {**by_size, 10: ["rank-0.pt does not match its checksum"]}
    (store.at(2).path / "manifest.json").write_text("{")
    assert (
        "damaged: manifest.json is missing or damaged" in slurmkit("checkpoints", "my rün", expect=1).stdout
    )
    for options, reason in [([], "its folder is gone"), (["--step", 10], "does not match its checksum")]:
        assert reason in slurmkit("checkpoints", "my rün", "--export", "out", *options, expect=1).stderr
    assert [one.step for one in store.committed()] == [2, 10]


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--step 3", 2, "It has steps 2, 10, 30"),
        ("--dtype float16", 2, "--dtype needs --export"),
        ("--export .", 2, "not an empty folder"),
        ("--export /dev/null/out", 1, "cannot export to /dev/null/out"),
        ("--export out", 1, "holds no model"),
    ],
)
def test_mistakes_get_a_message_and_leave_nothing(store, options, code, message):
    said = slurmkit("checkpoints", "my rün", *options.split(), expect=code).stderr
    assert message in said
    assert "Traceback" not in said
    assert [path.name for path in Path().iterdir()] == ["my rün"]


@pytest.mark.parametrize("framework", ["lightning", pytest.param("trainer", marks=pytest.mark.full)])
def test_from_pretrained_loads_an_export(framework):
    import torch
    from support import tiny
    from transformers import AutoModelForCausalLM

    trained = getattr(tiny, f"with_{framework}")("run", lambda _: None, model=tiny.llama, max_steps=2)
    done = slurmkit("checkpoints", "run", "--export", "a/b", "--dtype", "bfloat16", "--json")
    assert json.loads(done.stdout)["step"] == 2
    model, report = AutoModelForCausalLM.from_pretrained("a/b", output_loading_info=True)
    assert not any(report.values())
    assert model.dtype == torch.bfloat16
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert tiny.same_bits(tiny.weights_of(model), {name: value.bfloat16() for name, value in trained.items()})
