import os

from castwise.base import files


def test_a_link_is_written_through_and_its_file_keeps_its_permissions(tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    link.symlink_to(real)
    files.write_atomically(link, "first")
    real.chmod(0o600)
    files.write_atomically(link, "second")
    assert link.is_symlink() and real.read_text() == "second" and real.stat().st_mode & 0o777 == 0o600
    assert sorted(tmp_path.iterdir()) == [link, real]


def test_a_pipe_and_an_open_file_are_written_to(tmp_path):
    pipe, log = tmp_path / "pipe", tmp_path / "log"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader, log.open("a") as output:
        print("before", end=" ", file=output, flush=True)
        for path in (pipe, f"/dev/fd/{output.fileno()}"):
            files.write_atomically(path, "plan")
        assert pipe.is_fifo() and reader.read() == "plan" and log.read_text() == "before plan"
