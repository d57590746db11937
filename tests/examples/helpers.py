"""Runs the examples as users do: as programs."""

import os
import pathlib
import socket
import subprocess
import sys
import tempfile
import time

import orbax.checkpoint as ocp

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
TIMEOUT = 600
# Several runs compile the same programs, so they share a cache.
_CACHE = tempfile.TemporaryDirectory()
ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": _CACHE.name}
ENVIRONMENT["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def start(script, *flags):
    return subprocess.Popen(
        [sys.executable, str(EXAMPLES / script), *map(str, flags)],
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, succeeds=True):
    try:
        output = process.communicate(timeout=TIMEOUT)[0]
    finally:
        process.kill()
    assert (process.returncode == 0) == succeeds, output
    return output


def run(script, *flags, succeeds=True):
    """What the program prints."""
    return finish(start(script, *flags), succeeds)


def run_on_two_processes(script, *flags):
    """What the first of two processes on loopback prints. Each has one device."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = f"--coordinator=127.0.0.1:{port}", "--num_processes=2", "--cpu_devices=1"
    processes = [start(script, *flags, *cluster, f"--process_id={i}") for i in range(2)]
    try:
        return [finish(process) for process in processes][0]
    finally:
        for process in processes:
            process.kill()


def saved_steps(folder):
    """The finished checkpoints in a folder."""
    return sorted(int(p.name) for p in pathlib.Path(folder).glob("*") if p.name.isdigit())


def kill_after_a_checkpoint(folder, script, *flags):
    """Starts a run that saves into `folder`, and kills it. Returns the last step that it saved."""
    process, deadline = start(script, *flags), time.monotonic() + TIMEOUT
    while not saved_steps(folder) and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    process.kill()
    output = process.communicate()[0]
    assert saved_steps(folder), output
    return saved_steps(folder)[-1]


def last_state(folder):
    """The arrays of the last checkpoint in `folder`."""
    path = pathlib.Path(folder) / str(saved_steps(folder)[-1]) / "state"
    return ocp.StandardCheckpointer().restore(path)
