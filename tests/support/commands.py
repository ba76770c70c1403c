import subprocess
import sys


def run(*arguments, python=True, **keywords):
    """What a command prints. It must succeed."""
    command = [sys.executable] * python + [*map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **keywords)
    assert result.returncode == 0, result.stderr
    return result.stdout
