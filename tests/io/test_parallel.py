"""The process pool runs in a subprocess, because `enable_processes` is global."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from anchorfit.io import parallel
from tests.data import ROOT

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks")
PREAMBLE = """
import os, resource, signal, time
from anchorfit import AnchorfitError
from anchorfit.io.parallel import enable_processes, map_tasks
os.process_cpu_count = lambda: 2
signal.signal(signal.SIGINT, signal.default_int_handler)
enable_processes()
"""


def start_script(script):
    return subprocess.Popen(
        [sys.executable, "-W", "error", "-c", PREAMBLE + script],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def run_script(script):
    output, errors = start_script(script).communicate(timeout=60)
    assert not errors
    return output.splitlines()


def test_the_library_does_not_fork(monkeypatch):
    monkeypatch.setattr(parallel, "_may_fork", False)
    assert parallel.map_tasks(lambda _: os.getpid(), range(9), "") == [os.getpid()] * 9


def test_threads_run_concurrently_and_keep_the_order(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    barrier = threading.Barrier(2, timeout=30)
    results = parallel.map_threads(lambda task: (barrier.wait(), -task)[1], range(4))
    assert results == [0, -1, -2, -3]


@needs_fork
def test_each_task_runs_once_in_a_worker_and_results_keep_the_order():
    *started, results = run_script("""
parent = os.getpid()
def run_task(task):
    os.write(1, b"%d\\n" % task)
    return task if os.getpid() != parent else None
print(map_tasks(run_task, range(20), ""))
""")
    assert sorted(map(int, started)) == list(range(20))
    assert results == str(list(range(20)))


@needs_fork
def test_the_error_of_the_first_failing_task_is_raised():
    assert run_script("""
def run_task(task):
    if task >= 5:
        raise KeyError(task)
try:
    map_tasks(run_task, range(50), "")
except KeyError as error:
    print(error)
""") == ["5"]


@needs_fork
def test_a_killed_worker_is_an_error():
    [message] = run_script("""
try:
    map_tasks(lambda task: os._exit(9), range(20), "Reading")
except AnchorfitError as error:
    print(error)
""")
    assert message.startswith("Reading: a worker process was killed")


@needs_fork
@pytest.mark.parametrize("limit", range(4, 22, 2))
def test_tasks_complete_with_few_descriptors(limit):
    assert run_script(f"""
resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}))
print(sum(map_tasks(abs, range(20), "")))
""") == ["190"]


@needs_fork
@pytest.mark.parametrize(
    ("send_signal", "number"), [("killpg", "SIGINT"), ("kill", "SIGKILL")], ids=["ctrl-c", "kill"]
)
def test_workers_exit_silently_with_the_parent(send_signal, number):
    process = start_script("""
try:
    map_tasks(lambda task: (os.write(1, b"\\n"), time.sleep(0.1)), range(5000), "")
except KeyboardInterrupt:
    pass
""")
    process.stdout.readline()
    getattr(os, send_signal)(process.pid, getattr(signal, number))
    # The pipes reach their end only when every worker has exited.
    assert process.communicate(timeout=60)[1] == ""
