from pathlib import Path

import pytest

from support import RELEASE, run_python

pytestmark = pytest.mark.slow


@pytest.mark.skipif((2,) < RELEASE < (2, 16), reason="its Keras cannot open a later one's files")
def test_programs_and_files_of_the_first_release_still_work():
    """In a process of its own, since it checks what a bare `import castwise` does."""
    done = run_python(Path(__file__).with_name("check.py"))
    assert done.stdout.splitlines()[-1].startswith("0 failed")
