"""The tests that docs/python.md shows pass as they stand."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/python.md"


def test_the_page_s_tests_pass_on_two_ranks(torchrun, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    script = tmp_path / "test_npu.py"
    script.write_text("\n\n".join(blocks))
    job = torchrun("-m", "pytest", script, env={"HCCL_ASYNC_ERROR_HANDLING": "0"})
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("2 passed") == 2
