"""Runs tests/test_entry_points.py on each minor release of TensorFlow, for the table in docs/install.md.

Given environments such as `tf26 tf213`, it tries only those, and prints their rows.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "install.md"
FIRST_MINOR = 6
# By the beginning of a test's name.
COLUMNS = {
    "test_session": "Sessions",
    "test_function": "`function`",
    "test_enable": "`enable`",
    "test_initialize": "`initialize`",
    "test_tune": "`tune`, `compare`",
    "test_convert": "`convert`",
    "test_run": "`run`",
    "test_doctor": "`doctor`",
}
VERSIONS = "import sys, tensorflow as tf; print(tf.__version__, '%d.%d' % sys.version_info[:2])"


def make(environment: str, *words: str) -> None:
    done = subprocess.run(["make", f"TF={environment}", *words], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        print(f"===== {environment}\n{done.stdout}{done.stderr}", file=sys.stderr)


def versions(environment: str) -> list[str]:
    """Those of TensorFlow and of Python."""
    make(environment, "setup")
    python = ROOT / ".venv" / environment / "bin" / "python"
    return subprocess.run([python, "-c", VERSIONS], capture_output=True, text=True, check=True).stdout.split()


def row(environment: str, scratch: str) -> list[str]:
    cells, report = versions(environment), Path(scratch, f"{environment}.xml")
    make(environment, "test", f"ARGS=tests/test_entry_points.py --junitxml={report}")
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    for start in COLUMNS:
        ran = [
            case for case in cases if case.attrib["name"].startswith(start) and case.find("skipped") is None
        ]
        failed = any(case.find(kind) is not None for case in ran for kind in ("failure", "error"))
        cells.append("yes" if ran and not failed else "**no**")
    print(*cells, file=sys.stderr, flush=True)
    return cells


def main(chosen: list[str]) -> int:
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        os.environ["LOCK"] = f"flock {scratch}/lock"
        minors = range(FIRST_MINOR, 0 if chosen else int(versions("latest")[0].split(".")[1]))
        environments = chosen or ["tf115", *(f"tf2{minor}" for minor in minors), "latest"]
        rows = list(pool.map(lambda environment: row(environment, scratch), environments))
    header = ["TensorFlow", "Python", *COLUMNS.values()]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))
    print(table)
    if not chosen:
        partial = PAGE.with_name(f".{PAGE.name}")
        page = re.sub(r"\| TensorFlow \| Python \|.*\n(\|.*\n)*", table, PAGE.read_text(encoding="utf-8"))
        partial.write_text(page, encoding="utf-8")
        partial.replace(PAGE)
    return int("**no**" in table)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
