"""Runs Python code in a subprocess or from a page of the docs."""

import gc
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_doc_examples(page):
    """Run the Python blocks of `page` as one program, and return its namespace."""
    blocks, names = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL), {}
    exec("\n".join(blocks), names)
    return names


def run_python(code):
    """Run `code` in a new, seeded process that has imported only PyTorch. Assert that it succeeds, and return it."""
    preamble = f"import gc; gc.set_threshold{gc.get_threshold()}; import torch; torch.manual_seed(0)\n"
    code = preamble + textwrap.dedent(code)
    import_paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process
