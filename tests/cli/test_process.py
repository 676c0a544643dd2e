"""anchorfit as one step of a pipeline: real processes, signals and pipes."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import data

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and CPU affinity")

COMMAND = [sys.executable, "-m", "anchorfit"]
# A worker a file, so that ten files need the pool.
SMALL_TASKS = "import anchorfit.datasets.formats.yolo as y; y.FILES_PER_TASK = 1\n"


def run_python(script, **options):
    return subprocess.run(
        [sys.executable, data.write_file("script.py", script)],
        capture_output=True,
        text=True,
        timeout=60,
        **options,
    )


def test_one_core_gives_the_same_bytes_as_all():
    script = (
        f"{SMALL_TASKS}import anchorfit; "
        f"print(anchorfit.to_json(anchorfit.fit({str(data.SAMPLE)!r}, seed=3)))"
    )
    one = run_python(
        script, preexec_fn=lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    )
    assert "'boxes': 204" in one.stdout
    assert one.stdout == run_python(script).stdout


def test_a_script_needs_no_main_guard_even_under_spawn():
    data.write_yolo()
    script = (
        "import multiprocessing; multiprocessing.set_start_method('spawn')\n"
        f"{SMALL_TASKS}import anchorfit; print('once', len(anchorfit.fit('labels').labels))"
    )
    assert run_python(script).stdout == "once 30\n"


def test_the_api_works_inside_a_daemon_process():
    data.write_yolo()
    script = (
        f"{SMALL_TASKS}import anchorfit, multiprocessing\ndef count(_): return "
        "len(anchorfit.fit('labels').labels)\n"
        "print(multiprocessing.get_context('fork').Pool(1).map(count, [0]))"
    )
    assert run_python(script).stdout == "[30]\n"


def test_help_does_not_import_numpy():
    assert (
        run_python("import sys, anchorfit.cli; print('numpy' in sys.modules)").stdout == "False\n"
    )


def test_a_closed_pipe_is_quiet_and_not_a_failed_gate():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [*COMMAND, "check", "yolov5", data.SAMPLE], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_c_locale_copes_with_any_name():
    data.write_coco_boxes((10, 213, 5), path="données/写真.json")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    fitted = subprocess.run([*COMMAND, "fit", "données"], capture_output=True, env=environment)
    assert (
        subprocess.run(
            [*COMMAND, "check", "-"], input=fitted.stdout, capture_output=True, env=environment
        ).returncode
        == 0
    )
    failed = subprocess.run(
        [*COMMAND, "check", "yolov5", "données"], capture_output=True, env=environment
    )
    assert (failed.returncode, failed.stderr) == (1, b"")


def test_nothing_is_written_into_the_data_set(run):
    before = {
        path: path.stat().st_mtime_ns for path in [data.write_yolo("set"), *Path("set").rglob("*")]
    }
    assert run("fit", "set").status == 0
    assert {
        path: path.stat().st_mtime_ns for path in [Path("set"), *Path("set").rglob("*")]
    } == before


@pytest.mark.skipif(
    sys.platform == "linux" and len(os.sched_getaffinity(0)) < 2, reason="needs workers"
)
@pytest.mark.parametrize(
    ("send", "number", "status"), [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGKILL, -9)]
)
def test_an_interrupt_leaves_no_worker_and_no_file(send, number, status):
    data.write_yolo(count=400)
    script = (
        f"{SMALL_TASKS}import os, signal, time, anchorfit.cli\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "read = y.read_files\n"
        "y.read_files = lambda *a: (print(flush=True), time.sleep(0.1), read(*a))[2]\n"
        "anchorfit.cli.main()"
    )
    arguments = [sys.executable, "-c", script, "fit", "labels", "-o", "a.yaml"]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    ) as process:
        process.stdout.readline()  # A worker has started.
        time.sleep(0.3)
        send(process.pid, number)
        # The pipes close only when the last worker has gone.
        _, err = process.communicate(timeout=10)
    assert (process.returncode, b"Traceback" in err, sorted(os.listdir())) == (
        status,
        False,
        ["images", "labels"],
    )


def test_an_internal_error_exits_2_with_a_traceback():
    done = run_python(
        "import sys, anchorfit.cli, anchorfit.api as api\n"
        f"api.assess_anchors = None; sys.argv[1:] = ['check', 'yolov5', {str(data.SAMPLE)!r}]\n"
        "anchorfit.cli.main()"
    )
    assert (done.returncode, "internal error" in done.stderr, "Traceback" in done.stderr) == (
        2,
        True,
        True,
    )


@pytest.mark.parametrize(
    "redirection",
    [
        ">&-",
        ">/dev/full",
        "-o a.yaml 2>/dev/full",
        "-o a.yaml 2>&-",
        "--json >/dev/full 2>/dev/full",
        "--help >/dev/full",
    ],
)
def test_an_unwritable_stream_exits_2(redirection):
    command = shlex.join([*COMMAND, "fit", str(data.SAMPLE)])
    assert (
        subprocess.run(f"{command} {redirection}", shell=True, capture_output=True).returncode == 2
    )


def test_closed_standard_input_is_named():
    done = subprocess.run(
        [*COMMAND, "check", "-"], capture_output=True, preexec_fn=lambda: os.close(0)
    )
    assert (done.returncode, b"Standard input is closed" in done.stderr) == (2, True)
