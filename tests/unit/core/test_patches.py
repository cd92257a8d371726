"""What happens when a library has changed under a patch."""

import sys
from types import SimpleNamespace

import pytest
from support import REPO, execute

from slurmkit.core.patches import patching
from slurmkit.core.patches.patching import Misfit, fits, require, stepping_aside
from slurmkit.core.patches.table import KNOWN_VERSIONS, Patch


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(patching, "_warned_of", set())
    monkeypatch.delenv("RANK", raising=False)


def needing(need):
    return Patch("torch", "do that", (need,))


@pytest.mark.parametrize(
    ("parameters", "method", "expected"),
    [
        ("a, *, b", lambda a, b: 0, True),
        ("a, *, b", lambda a, new=1, b=2: 0, True),
        ("a, *, b", lambda *args, **kwargs: 0, True),
        ("a, *, b, ...", lambda a, b, new: 0, True),
        ("a, *, b", lambda a, b, new: 0, False),
        ("a, *, b, ...", lambda a, renamed: 0, False),
        ("a, b", lambda b, a: 0, False),
        ("a, b", lambda a, *, b: 0, False),
        ("", lambda new: 0, False),
        ("", None, False),
    ],
)
def test_a_method_must_take_what_the_patch_passes(parameters, method, expected):
    assert fits(needing(f"it.method({parameters})"), it=SimpleNamespace(method=method)) == expected


@pytest.mark.parametrize(
    ("need", "expected"),
    [
        ("json:decoder.JSONDecoder", True),
        ("json:gone.name", False),
        ("json.gone:name", False),
        ("json:gone or json:loads(s)", True),
        ("json:gone or nothing", True),
        ("json:loads(renamed) or nothing", False),
    ],
)
def test_the_first_choice_that_exists_must_fit(need, expected):
    assert fits(needing(need)) == expected


def test_a_patch_that_was_asked_for_names_what_is_gone_and_a_version_that_works():
    with pytest.raises(Misfit, match=r"cannot do that with torch .*: there is no json:gone") as raised:
        require(needing("json:gone()"))
    assert f"torch=={KNOWN_VERSIONS['torch'][1]} works" in raised.value.hint


def test_a_patch_that_fails_when_called_warns_once_and_lets_an_interrupt_through(capsys):
    for _ in range(2):
        with stepping_aside(needing("")):
            raise KeyError("changed")
    assert capsys.readouterr().err.count("KeyError: 'changed'. The script goes on") == 1
    with pytest.raises(KeyboardInterrupt), stepping_aside(needing("")):
        raise KeyboardInterrupt


def test_the_newest_known_versions_are_those_that_are_tested():
    lines = (REPO / "constraints.txt").read_text().split()
    pins = {f"{name}=={newest}" for name, (_, newest) in KNOWN_VERSIONS.items() if name != "python"}
    assert pins <= set(lines)


def test_the_hook_imports_nothing_slow_to_check_its_first_patch():
    script = (
        "import sys; from slurmkit.compute.hook.startup import fits, table\n"
        "assert fits(table.END_OF_SCRIPT)\n"
        "assert not {'inspect', 'importlib.metadata', 'torch'} & sys.modules.keys()"
    )
    execute(sys.executable, "-c", script)
