"""Runs Python in a fresh process that can import what this one can."""

import os
import subprocess
import sys
import textwrap


def start_python(code, **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


def run_python(code, **environment):
    """What the code prints. It must succeed."""
    done = start_python(code, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
