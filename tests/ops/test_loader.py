"""The build, with a source that compiles in a moment."""

import ctypes
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

from castwise.ops import loader
from castwise.ops.native import compiler
from castwise.ops.native.compiler import Library, TranslationUnit


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setenv("CASTWISE_CACHE_DIR", str(tmp_path / "my cache"))
    monkeypatch.setattr(tf.sysconfig, "get_link_flags", list)  # Linking TensorFlow takes seconds.
    folder = tmp_path / "my sources"
    folder.mkdir()
    (folder / "answer.h").write_text("#define ANSWER 1\n")
    (folder / "tiny.cc").write_text('#include "answer.h"\nextern "C" int answer() { return ANSWER; }\n')
    return folder


def tiny(sources, *flags):
    return Library("tiny", [TranslationUnit(sources / "tiny.cc", flags)])


def load(sources, *flags):
    return loader.load(tiny(sources, *flags), lambda path: ctypes.CDLL(str(path)).answer())


def test_builds_once_with_one_notice_and_a_record(sources, caplog, monkeypatch):
    path, answer = load(sources)
    monkeypatch.setenv("CXX", "/gone/g++")
    (sources / "unrelated.cc").write_text("")
    assert load(sources) == (path, 1) == (path, answer)
    assert caplog.text.count("compiling the tiny library") == 1
    record = json.loads(path.with_suffix(".json").read_text())
    assert record["tensorflow"][0] == tf.__version__
    assert record["compiler"] and set(record["sources"]) == {"tiny.cc", "answer.h"}


def test_a_change_of_header_flags_or_tensorflow_rebuilds(sources, monkeypatch):
    results = [load(sources)]
    (sources / "answer.h").write_text("#define ANSWER 2\n")
    results += [load(sources), load(sources, "-O2")]
    monkeypatch.setattr(tf.version, "VERSION", "99.0.0")
    results.append(load(sources))
    assert len({path for path, _ in results}) == 4
    assert [answer for _, answer in results] == [1, 2, 2, 2]


def test_a_truncated_library_is_rebuilt_rather_than_opened(sources):
    path, _ = loader.load(tiny(sources), str)
    path.write_bytes(path.read_bytes()[:2000])
    assert load(sources) == (path, 1)


@pytest.mark.parametrize("cxx", ["", "/gone/g++", "'"])
def test_no_compiler_says_what_to_install(sources, monkeypatch, cxx):
    monkeypatch.setenv("CXX", cxx)
    monkeypatch.setenv("PATH", str(sources))
    with pytest.raises(loader.BuildError, match=r"needs a C\+\+ compiler.*apt-get install g\+\+"):
        load(sources)


def test_cxx_is_a_path_with_spaces_or_a_command(sources, monkeypatch):
    link = sources / "my c++"
    link.symlink_to(shutil.which("c++"))
    monkeypatch.setenv("CXX", str(link))
    assert compiler.find_cxx() == [str(link)]
    (sources / "answer.h").write_text("")
    monkeypatch.setenv("CXX", "env c++ -DANSWER=7")
    assert load(sources)[1] == 7


def test_a_failed_build_shows_the_error_and_is_not_tried_again(sources, caplog):
    (sources / "answer.h").write_text("#error out of cheese\n")
    library = loader._Once(lambda: tiny(sources), str)
    for _ in range(2):
        with pytest.raises(loader.BuildError, match="out of cheese"):
            library.get()
    assert caplog.text.count("compiling") == 1
    assert [file.suffix for file in (sources.parent / "my cache").iterdir()] == [".lock"]


def test_threads_open_a_library_once(sources):
    opened = []
    library = loader._Once(lambda: tiny(sources), opened.append)
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: library.get()[0], range(4)))
    assert opened == list(paths)


def test_build_all_gives_the_cpu_libraries_and_survives_a_gpu_without_nvcc(monkeypatch, caplog):
    def refuse():
        raise loader.BuildError("no nvcc")

    monkeypatch.setattr(loader, "gpus", lambda: ["a GPU"])
    monkeypatch.setattr(loader, "_gpu_kernels", loader._Once(refuse, str))
    paths = loader.build_all()
    assert [path.name.split("-")[0] for path in paths if path.is_file()] == ["bridge", "kernels", "fusion"]
    assert "no nvcc" in caplog.text


def test_only_the_calling_thread_asks_tensorflow_for_flags(monkeypatch, tmp_path):
    """The bridge may be built while that thread is still importing TensorFlow."""
    threads = []
    monkeypatch.setattr(
        tf.sysconfig, "get_compile_flags", lambda: threads.append(threading.get_ident()) or []
    )
    monkeypatch.setattr(compiler, "run", lambda command: "")
    compiler.build(Library("any", [TranslationUnit(tmp_path / "a.cc", [])]), ["c++"], tmp_path / "a.so")
    assert threads == [threading.get_ident()]
