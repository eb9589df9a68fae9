"""Runs the `worker_*.py` scripts beside this file, for what needs a process of its own."""

import contextlib
import os
import pathlib
import subprocess
import sys
import tempfile

TIMEOUT_SECONDS = 300


@contextlib.contextmanager
def started(script, *args, **environment):
    """Starts a script, and gives a function that waits for it to succeed and returns what it printed."""
    command = [sys.executable, pathlib.Path(__file__).with_name(script), *map(str, args)]
    # gRPC would send even a loopback connection through a proxy.
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=inherited | environment, stdout=log, stderr=log)

        def finish():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(TIMEOUT_SECONDS)
            log.seek(0)
            output = log.read()
            assert process.returncode == 0, f"{script} gave exit code {process.returncode}:\n{output}"
            return output

        try:
            yield finish
        finally:
            process.kill()
            process.wait()


def run_worker(script, *args, **environment):
    with started(script, *args, **environment) as finish:
        return finish()
