import os
import subprocess
import sys
from pathlib import Path


def test_mutated_files_of_every_format_neither_crash_nor_hang(example):
    command = [sys.executable, "-m", "tests.fuzz", example, "1500"]
    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each would reserve address space
    root = Path(__file__).parent.parent
    run = subprocess.run(command, cwd=root, env=one_thread, capture_output=True, text=True)
    assert run.stdout.startswith("0 findings in 1,500"), run.stdout + run.stderr
