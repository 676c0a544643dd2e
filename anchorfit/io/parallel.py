"""Run tasks on several cores, and show their progress on a terminal."""

import gc
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any
lazy import multiprocessing
lazy import signal
lazy import threading
lazy from concurrent import futures

lazy from tqdm import tqdm

from anchorfit.errors import AnchorfitError
from anchorfit.limits import MIB

_MAX_WORKERS = 8
_MIN_TASKS = 4  # Fewer tasks finish in less time than a process pool takes to start.

_may_fork = False
_worker_function: Callable[[int], Any]  # Defined in worker processes only.


def enable_processes() -> None:
    """Let `map_tasks` fork. A library must not, as its host may have threads that hold locks."""
    global _may_fork
    _may_fork = sys.platform == "linux"
    # Freeing one large block raises glibc's trim threshold. Otherwise it returns each task's
    # temporary arrays to the kernel, and the page faults take a sixth of the workers' time.
    bytes(30 * MIB)


def show_progress[Item](
    items: Iterable[Item], label: str, total: int | None = None
) -> Iterable[Item]:
    """Show a progress bar after 0.4 s, if standard error is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        return items
    tqdm.monitor_interval = 0  # The monitor thread would be alive at a later fork.
    return tqdm(items, label, total, leave=False, delay=0.4, bar_format="{l_bar}{bar}| {remaining}")


def map_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task]
) -> list[Result]:
    """Apply a function that releases the GIL, as numpy does, to each task."""
    if (worker_count := _count_workers(tasks)) < 2:
        return list(map(function, tasks))
    with futures.ThreadPoolExecutor(worker_count) as pool:
        return list(pool.map(function, tasks))


def map_tasks[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], label: str
) -> list[Result]:
    """Apply a function to each task, once. Results and the first error come in task order.

    After `enable_processes`, the results must be picklable; `function` and `tasks` need not be.
    """
    if _may_fork and len(tasks) >= _MIN_TASKS and (worker_count := _count_workers(tasks)) > 1:
        try:
            if pool := _start_pool(lambda index: function(tasks[index]), worker_count):
                try:
                    results = pool.map(_run_task, range(len(tasks)))
                    return list(show_progress(results, label, len(tasks)))
                finally:
                    pool.shutdown(cancel_futures=True)
        except futures.BrokenExecutor as error:
            raise AnchorfitError(
                f"{label}: a worker process was killed. Check that there is enough free memory."
            ) from error
    return [function(task) for task in show_progress(tasks, label)]


def _count_workers(tasks: Sequence[object]) -> int:
    return min(os.process_cpu_count() or 1, _MAX_WORKERS, len(tasks))


def _start_pool(function: Callable[[int], Any], worker_count: int) -> futures.Executor | None:
    """Fork the workers, or return None if descriptors, processes or semaphores are unavailable."""
    pool = None
    # The workers inherit the blocked signal, so that only the parent reports Ctrl-C.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        context = multiprocessing.get_context("fork")
        pool = futures.ProcessPoolExecutor(worker_count, context, _initialize_worker, (function,))
        pool.submit(int)  # The first submission forks.
        return pool
    except OSError, RuntimeError:
        if pool:
            pool.kill_workers()
        return None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _initialize_worker(function: Callable[[int], Any]) -> None:
    global _may_fork, _worker_function
    _may_fork, _worker_function = False, function
    gc.freeze()  # A collection would copy every inherited page.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """If the parent is killed, a worker would otherwise wait for its next task indefinitely."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_task(index: int) -> Any:
    return _worker_function(index)
