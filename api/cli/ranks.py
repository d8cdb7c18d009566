"""Starts the processes of `castwise run --ranks`, and ends them together. It imports no TensorFlow."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import IO, Any, NoReturn, Sequence

from castwise.base import network, notices

# In the arguments of the script, which follow its name or its module's.
_RANK = "{rank}"
_GRACE = 3.0
_STRAGGLING = 60.0
_LONGEST_LINE = 1 << 16
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_SET_PARENT_DEATH_SIGNAL = 1
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_writing = threading.Lock()


class _Signalled(Exception):
    pass


def become_launcher(
    command: list[str], variables: Sequence[dict[str, str]], shares_network: bool
) -> NoReturn:
    """Replaces this process by the launcher of the ranks."""
    # `variables` has each rank's additions to the environment. A namespace needs a threadless process.
    job = json.dumps([command, variables, shares_network])
    os.execv(sys.executable, [sys.executable, "-m", __name__, job])


def launch(command: list[str], variables: Sequence[dict[str, str]], shares_network: bool) -> int:
    if not shares_network:
        try:
            network.isolate()
        except OSError as error:
            print(
                f"castwise: error: cannot give the ranks a network of their own ({error.strerror}), and "
                "TensorFlow's servers would let anyone who reaches this machine run code on it. Allow user "
                "namespaces, or pass --share-network if the network is trusted.",
                file=sys.stderr,
            )
            return 1
    cluster = {"worker": [f"localhost:{port}" for port in _free_ports(len(variables))]}
    ranks: list[subprocess.Popen] = []
    copiers: list[threading.Thread] = []
    ending: int = signal.SIGTERM
    try:
        for signum in _ENDING:
            # `nohup` asks for that one to be ignored.
            if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:
                signal.signal(signum, _raise)
        for rank, own in enumerate(variables):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
            words = [*command[:3], *(word.replace(_RANK, str(rank)) for word in command[3:])]
            ranks.append(_start(words, {**os.environ, **own, "TF_CONFIG": config}, rank))
        for rank, process in enumerate(ranks):
            for pipes in ((process.stdout, sys.stdout.buffer), (process.stderr, sys.stderr.buffer)):
                copiers.append(threading.Thread(target=_copy, args=(rank, *pipes), daemon=True))
                copiers[-1].start()
        status, message = _wait(ranks)
    except _Signalled as signalled:
        ending = signalled.args[0]
        status, message = 128 + ending, ""
    finally:
        _end(ranks, ending)
    for copier in copiers:
        copier.join(_GRACE)
    if message:
        print(f"castwise: error: {message}", file=sys.stderr)
    return status


def _raise(number: int, _: Any) -> NoReturn:
    raise _Signalled(number)


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for listener in sockets:
            listener.bind(("127.0.0.1", 0))
        return [listener.getsockname()[1] for listener in sockets]


def _start(command: list[str], environment: dict[str, str], rank: int) -> subprocess.Popen:
    def die_with_launcher() -> None:
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))

    # In a session of its own, a rank can be ended along with all that it has started.
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL if rank else None,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=die_with_launcher,
    )


def _copy(rank: int, source: IO[bytes], target: IO[bytes]) -> None:
    def write(lines: list[bytes]) -> None:
        # A closed output must not leave the rank waiting on a full pipe.
        with _writing, contextlib.suppress(OSError):
            for line in lines:
                target.write(b"[rank %d] %s%s" % (rank, line, b"" if line[-1:] in b"\r\n" else b"\n"))
            target.flush()

    rest = b""
    for chunk in iter(lambda: os.read(source.fileno(), _LONGEST_LINE), b""):
        lines = _LINE.findall(rest + chunk)
        rest = lines.pop() if lines[-1][-1:] not in b"\r\n" and len(lines[-1]) < _LONGEST_LINE else b""
        write(lines)
    write([rest] if rest else [])


def _wait(ranks: list[subprocess.Popen]) -> tuple[int, str]:
    """Waits until all ranks have ended, or one has failed."""
    running = {process.pid: rank for rank, process in enumerate(ranks)}
    while running:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert ended is not None
        # It may be a job of the shell that became this process, or an orphan if this is a container's first.
        if ended.si_pid not in running:
            os.waitpid(ended.si_pid, 0)
            continue
        rank = running.pop(ended.si_pid)
        status = ranks[rank].wait()
        if status:
            how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
            others = ", so the others were ended" if running else ""
            return status if status > 0 else 128 - status, f"rank {rank} {how}{others}"
        if len(running) == len(ranks) - 1:
            text = f"rank {rank} ended a while ago. If the others wait for it, they take more steps than it."
            reminder = threading.Timer(_STRAGGLING, notices.warn, [text])
            reminder.daemon = True
            reminder.start()
    return 0, ""


def _end(ranks: list[subprocess.Popen], first: int) -> None:
    """Terminates the ranks, and kills those that do not exit."""
    # A rank that waits for another in TensorFlow does not come back to Python to handle a signal.
    for signum in _ENDING:
        signal.signal(signum, signal.SIG_IGN)
    for number in (first, signal.SIGKILL):
        for process in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
        deadline = time.monotonic() + _GRACE
        for process in ranks:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))


if __name__ == "__main__":
    sys.exit(launch(*json.loads(sys.argv[1])))
