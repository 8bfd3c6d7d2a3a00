"""Run Python command lines in processes forked from a server that has imported torch, which saves 3 s per process.

The process imports miniddpm itself. It exits without interpreter finalisation, and its startup variables, such as
PYTHONPATH and PYTHONIOENCODING, have no effect: a test of those needs `helpers.run_python`.
"""

import multiprocessing
import os
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo"])  # every optimiser imports torch._dynamo


def execute_command_line(args, env, stdout_path, stderr_path):
    multiprocessing.set_start_method(None, force=True)  # restores the platform's default, for DataLoader workers
    os.environ.clear()
    os.environ.update(env)
    for stream, path in ((sys.stdout, stdout_path), (sys.stderr, stderr_path)):
        if path:
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOCTTY), stream.fileno())
    flag, target, *target_args = args
    sys.argv = [flag, *target_args]
    if flag == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})


@contextmanager
def fork_python(*args, env=None, stdout_path=None, stderr_path=None):
    "Yield a `multiprocessing.Process` that runs `-m MODULE ...` or `-c CODE ...`. Kill it on exit if it still runs."
    assert args[0] in ("-m", "-c")
    process_args = list(map(str, args)), dict(env or os.environ), stdout_path, stderr_path
    process = CONTEXT.Process(target=execute_command_line, args=process_args)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def run_forked_python(*args, env=None, timeout=300):
    "Run `args` with `fork_python`, assert that the exit code is 0, and return stdout."
    with TemporaryDirectory() as directory:
        paths = Path(directory, "stdout"), Path(directory, "stderr")
        with fork_python(*args, env=env, stdout_path=paths[0], stderr_path=paths[1]) as process:
            process.join(timeout)
        stdout, stderr = (path.read_text() for path in paths)
    assert process.exitcode == 0, stdout + stderr
    return stdout
