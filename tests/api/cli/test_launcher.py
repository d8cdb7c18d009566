"""The launcher of `castwise run --ranks`, on stand-ins for scripts. Only one needs TensorFlow."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from castwise.base import network
from castwise.base.tf import gpus
from castwise.cli import CommandError, ranks, run

# It starts a child, and then waits as deafly as a rank in a collective op.
STUBBORN = """
    import os, signal, subprocess, sys, time
    child = subprocess.Popen(["sleep", "600"])
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_IGN)
    print(os.getpid(), child.pid, flush=True)
    time.sleep(600)
"""


@contextlib.contextmanager
def launched(source, shares_network=True):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    own = [{"RANK_SIZE": "2", "RANK_ID": rank} for rank in "01"]
    job = [sys.executable, "-m", ranks.__name__, json.dumps([command, own, shares_network])]
    with subprocess.Popen(job, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


def numbers(launcher):
    """Of each rank's first line."""
    lines = sorted(launcher.stdout.readline() for _ in range(2))
    return [list(map(int, line.split("]")[1].split())) for line in lines]


def are_gone(pids):
    def is_alive(pid):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"

    deadline = time.monotonic() + 5
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_alive, pids))


@pytest.mark.slow
def test_each_line_shows_its_rank_and_a_failure_gives_its_status():
    source = """
        import os, sys, time
        rank = os.environ["RANK_ID"]
        sys.stdout.write("bar 1\\rbar 2\\nwhole " + rank + "\\nunfinished")
        print("warned", file=sys.stderr)
        if rank == "1":
            time.sleep(0.5)
            sys.exit(7)
    """
    with launched(source) as launcher:
        out, err = launcher.communicate(timeout=30)
    for rank in "01":
        assert re.findall(rf"\[rank {rank}\] (.*)", out) == ["bar 1", "bar 2", f"whole {rank}", "unfinished"]
        assert f"[rank {rank}] warned" in err
    assert launcher.returncode == 7 and "rank 1 exited with status 7" in err


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["a rank is killed", "Ctrl-C"])
def test_no_process_is_left_behind(ending):
    with launched(STUBBORN) as launcher:
        first, second = numbers(launcher)
        os.kill(*((launcher.pid, signal.SIGINT) if ending == "Ctrl-C" else (second[0], signal.SIGKILL)))
        err = launcher.communicate(timeout=30)[1]
    assert are_gone([*first, *second]) and launcher.returncode == (130 if ending == "Ctrl-C" else 137)
    assert ("rank 1 was killed by signal 9, so the others were ended" in err) == (ending != "Ctrl-C")


@pytest.mark.slow
def test_the_ranks_servers_cannot_be_reached_from_outside_and_a_waiting_rank_is_ended():
    source = """
        import json, os
        peers = json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"]
        from castwise.npu import get_rank_id, hccl_ops, tf
        tf.disable_eager_execution()
        total, sess = hccl_ops.allreduce(1, "sum"), tf.Session()
        assert sess.run(total) == 2
        print(os.getpid(), peers[get_rank_id()].split(":")[1], flush=True)
        sess.run(total) if get_rank_id() == 0 else os.system("sleep 600")
    """
    with launched(source, shares_network=False) as launcher:
        if not launcher.stdout.buffer.peek(1):
            err = launcher.stderr.read()
            assert "cannot give the ranks a network" in err, err
            pytest.skip("this machine allows no network namespace")
        found = numbers(launcher)
        for pid, port in found:
            listening = "".join(Path(f"/proc/{pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
            assert f":{port:04X} " in listening
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port), timeout=5)
            assert os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")
        os.kill(found[1][0], signal.SIGKILL)
        assert "rank 1 was killed" in launcher.communicate(timeout=30)[1] and are_gone([found[0][0]])


def test_without_a_namespace_it_refuses_and_names_the_flag(monkeypatch, capsys):
    def refuse():
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(network, "isolate", refuse)
    assert ranks.launch(["false"], [{}], shares_network=False) == 1
    assert "--share-network" in capsys.readouterr().err


def test_each_rank_gets_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(gpus, "visible", lambda: ["a GPU"] * 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 2,7")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in run._by_rank(2)] == ["5", "2"]
    for count, message in ((4, "4 ranks need as many GPUs"), (0, "must be from 1")):
        with pytest.raises(CommandError, match=message):
            run._by_rank(count)
