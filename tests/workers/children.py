"""A script with its own signal handlers and child processes. It prints what becomes of them."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from faults import strike


def leave(*_):
    sys.exit(42)


def with_own_handler(ready):
    signal.signal(signal.SIGTERM, leave)
    ready.set()
    time.sleep(900)


if __name__ == "__main__":
    for method in ("fork", "spawn", "forkserver"):
        context = multiprocessing.get_context(method)
        with context.Pool(1) as pool:
            worker = pool.apply(os.getpid)
            strike(sys.argv[1:], method)
            print(method, "same worker:", pool.apply(os.getpid) == worker)
            pool.apply_async(time.sleep, [900])  # Leaving the block has to terminate a busy worker.
        sleeper = context.Process(target=time.sleep, args=[900])
        sleeper.start()
        sleeper.terminate()
        handler = context.Process(target=with_own_handler, args=[ready := context.Event()])
        handler.start()
        ready.wait()
        handler.terminate()
        for child in (sleeper, handler):
            child.join()
        print(method, "exit codes:", sleeper.exitcode, handler.exitcode)
    for options in ({}, {"preexec_fn": os.setsid}):
        program = subprocess.Popen(["sleep", "900"], **options)
        program.terminate()
        print("program:", program.wait())
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: print("own handler:", number))
        signal.raise_signal(number)
    print("module:", __name__, Path(sys.argv[0]).name, Path(sys.path[0]).name)
