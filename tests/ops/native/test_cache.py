"""The cache on its own, with a text file standing in for the library."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from castwise.ops.native import cache
from castwise.ops.native.errors import BuildError
from support import ROOT

# A bare stand-in for the package spares each process the import of TensorFlow.
PROCESS = f"""
import os, sys, time, types
sys.modules["castwise.ops"] = types.ModuleType("castwise.ops")
sys.modules["castwise.ops"].__path__ = [{str(ROOT / "ops")!r}]
from castwise.ops.native import cache

def build(path):
    path.write_text("half")
    print("building", flush=True)
    time.sleep(float(sys.argv[1]))
    path.write_text("whole")
    return {{}}

if len(sys.argv) > 2 and os.geteuid() == 0:
    os.setuid(65534)
print("ready", flush=True)
sys.stdin.read()
print(*cache.load("tiny", {{}}, build, lambda path: path.read_text()))
"""


def start(*args):
    command = [sys.executable, "-c", PROCESS, *map(str, args)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "ready\n"
    return process


class Builder:
    def __init__(self):
        self.builds = 0

    def build(self, path):
        self.builds += 1
        path.write_text("whole")
        return {}

    def load(self, open_library=Path.read_text):
        return cache.load("tiny", {}, self.build, open_library)


@pytest.fixture
def builder(tmp_path, monkeypatch):
    monkeypatch.setenv("CASTWISE_CACHE_DIR", str(tmp_path / "cache"))
    return Builder()


@pytest.fixture
def default_places(monkeypatch):
    """A home and a temporary directory that an unprivileged process can reach."""
    with tempfile.TemporaryDirectory() as name:
        home, temporary = Path(name).resolve() / "home", Path(name).resolve() / "tmp"
        for path, mode in ((Path(name), 0o755), (home, 0o755), (temporary, 0o1777)):
            path.mkdir(exist_ok=True)
            path.chmod(mode)
        monkeypatch.delenv("CASTWISE_CACHE_DIR", raising=False)
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("TMPDIR", str(temporary))
        monkeypatch.setattr(tempfile, "tempdir", str(temporary))
        yield home, temporary


@pytest.mark.slow
def test_eight_processes_share_one_build(builder):
    processes = [start(0.3) for _ in range(8)]
    for process in processes:
        process.stdin.close()
    outputs = [process.stdout.read() for process in processes]
    assert [process.wait() for process in processes] == [0] * 8
    assert "".join(outputs).count("building") == 1
    assert all(output.endswith(" whole\n") for output in outputs)


def test_a_killed_build_leaves_no_lock_and_no_litter(builder):
    with start(60) as process:
        process.stdin.close()
        assert process.stdout.readline() == "building\n"
        process.send_signal(signal.SIGKILL)
    path, content = builder.load()
    assert content == "whole"
    assert sorted(file.suffix for file in path.parent.iterdir()) == [".json", ".lock", ".so"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_text("who"),
        lambda path: path.unlink(),
        lambda path: path.chmod(0o777),
        lambda path: path.with_suffix(".json").write_text("{"),
        lambda path: path.with_suffix(".json").write_text("[]"),
        lambda path: path.with_suffix(".json").unlink(),
    ],
)
def test_a_damaged_entry_is_rebuilt_once(builder, damage):
    damage(builder.load()[0])
    assert [builder.load()[1] for _ in range(2)] == ["whole"] * 2
    assert builder.builds == 2


def test_a_library_that_stopped_loading_is_rebuilt_then_reported(builder):
    def fail(path):
        raise OSError("undefined symbol")

    builder.load()
    with pytest.raises(BuildError, match="does not load: undefined symbol"):
        builder.load(fail)
    assert builder.builds == 2


def test_a_file_system_without_locks(builder, monkeypatch):
    def refuse(*args):
        raise OSError("no locks available")

    monkeypatch.setattr(cache.fcntl, "flock", refuse)
    assert builder.load()[1] == "whole"


@pytest.mark.parametrize("level", [0, 1])
def test_nothing_is_loaded_from_where_others_can_write(builder, level):
    shared = builder.load()[0].parents[level]
    shared.chmod(0o777)
    with pytest.raises(BuildError, match=f"other users can write to {shared}.*CASTWISE_CACHE_DIR"):
        builder.load(lambda path: pytest.fail("it was opened"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a directory away")
def test_nothing_is_loaded_from_another_user_or_a_shared_group(builder):
    directory = builder.load()[0].parent
    os.chown(directory, 12345, 12345)
    with pytest.raises(BuildError, match="belongs to another user"):
        builder.load()
    os.chown(directory, 0, 12345)
    directory.chmod(0o775)
    with pytest.raises(BuildError, match="other users can write"):
        builder.load()


def test_a_loose_umask_still_gives_a_private_cache(builder, monkeypatch, tmp_path):
    monkeypatch.setenv("CASTWISE_CACHE_DIR", str(tmp_path / "a" / "b"))
    umask = os.umask(0)
    try:
        builder.load()
        builder.load()
    finally:
        os.umask(umask)
    assert builder.builds == 1


def test_the_default_is_in_the_home_directory(default_places):
    assert Builder().load()[0].parent == default_places[0] / ".cache" / "castwise"


def test_a_read_only_home_falls_back_to_the_temporary_directory(default_places):
    home, temporary = default_places
    home.chmod(0o555)
    with start(0, "unprivileged") as process:
        assert process.communicate()[0].startswith(f"building\n{temporary}/castwise-")


def test_a_read_only_cache_is_used_as_it_is(default_places):
    path, _ = Builder().load()
    path.parent.chmod(0o555)
    with start(0, "unprivileged") as process:
        assert process.communicate()[0] == f"{path} whole\n"
    path.parent.chmod(0o755)
