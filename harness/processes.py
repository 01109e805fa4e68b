"""Runs many commands side by side, and pauses them all while one is timed."""

import heapq
import itertools
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from harness import ROOT

# For the kernels that paused processes have queued.
SETTLE_SECONDS = 0.05
RETRIES, RETRY_SECONDS = 50, 0.2
TICK_SECONDS = 0.5

Process = subprocess.Popen[str]


class Failure(Exception):
    """Ends one model's part of a stage, and becomes its row."""


class Slots:
    """A semaphore that serves the lowest rank first."""

    def __init__(self, count: int) -> None:
        self._free, self._changed, self._tickets = count, threading.Condition(), itertools.count()
        self._queue: list[tuple[int, int]] = []

    @contextmanager
    def take(self, rank: int) -> Iterator[None]:
        with self._changed:
            heapq.heappush(self._queue, mine := (rank, next(self._tickets)))
            self._changed.wait_for(lambda: self._free and self._queue[0] == mine)
            heapq.heappop(self._queue)
            self._free -= 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._free += 1
                self._changed.notify_all()


def send(process: Process, number: int) -> None:
    """Each command has a process group of its own, which takes in what it starts."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


class Processes:
    def __init__(self, seconds: float, is_quiet: Callable[[], bool]) -> None:
        self._is_quiet = is_quiet
        self.deadline = time.monotonic() + seconds
        self.seconds_alone = 0.0
        # Each running command, with the seconds that it has left. They do not pass while it is paused.
        self._left: dict[Process, float] = {}
        self._paused: set[Process] = set()
        self._turn = threading.RLock()
        self._owner: int | None = None
        self._wanting: list[None] = []
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            for process, left in self._left.copy().items():
                if process.returncode is not None:
                    del self._left[process]
                elif left <= 0 or time.monotonic() > self.deadline:
                    send(process, signal.SIGKILL)
                elif process not in self._paused:
                    self._left[process] -= TICK_SECONDS

    def is_alone(self) -> bool:
        return self._owner == threading.get_ident()

    @contextmanager
    def alone(self, keeping: Process | None = None) -> Iterator[None]:
        """Pauses every other command, and lets only this thread start any. They go on when nobody else wants that."""
        self._wanting.append(None)
        with self._turn:
            began, outer, self._owner = time.monotonic(), self._owner, threading.get_ident()
            try:
                others = [p for p in self._left.copy() if p.returncode is None and p is not keeping]
                self._pause(others)
                # A process that was stopped in the middle of a copy keeps taking its time slices of the GPU.
                for _ in range(RETRIES):
                    if not others or self._is_quiet():
                        break
                    self._resume(others)
                    time.sleep(RETRY_SECONDS)
                    self._pause(others)
                if keeping:
                    self._resume([keeping])
                yield
            finally:
                self._owner = outer
                self._wanting.pop()
                if not self._wanting:
                    self._resume(list(self._paused))
                if outer is None:
                    self.seconds_alone += time.monotonic() - began

    def _pause(self, processes: list[Process]) -> None:
        if not (processes := [process for process in processes if process not in self._paused]):
            return
        self._paused.update(processes)
        for process in processes:
            send(process, signal.SIGSTOP)
        # One that is ending does not stop, and keeps the driver busy until it is gone.
        for process in processes:
            with suppress(ChildProcessError):
                os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        time.sleep(SETTLE_SECONDS)

    def _resume(self, processes: list[Process]) -> None:
        for process in processes:
            send(process, signal.SIGCONT)
            self._paused.discard(process)

    def run(
        self, words: list[str], seconds: float, variables: Mapping[str, str], talk: Callable[[Process], str]
    ) -> tuple[int, str, str]:
        """The status, output and errors of a command, which is killed at its limit or at the deadline."""
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            with self._turn:
                if time.monotonic() >= self.deadline:
                    raise Failure("not run: out of time")
                process = subprocess.Popen(
                    words,
                    cwd=ROOT,
                    env={**os.environ, **variables},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    text=True,
                    errors="replace",
                    process_group=0,
                )
                self._left[process] = seconds
            try:
                output = talk(process)
            finally:
                send(process, signal.SIGKILL)
                status = process.wait()
            errors.seek(0)
            return status, output, errors.read() + "\nkilled: out of time or memory" * (status == -signal.SIGKILL)

    @staticmethod
    def listen(process: Process) -> str:
        return process.communicate()[0]

    def open_gate(self, process: Process) -> str:
        """For a command that prints `ready` and then waits for a line: it prepares beside the others, and ends alone."""
        assert process.stdout
        if "ready\n" not in process.stdout:
            return self.listen(process)
        with self.alone(keeping=process):
            return process.communicate("\n")[0]

    def close(self) -> None:
        self.deadline = 0
        for process in self._left.copy():
            if process.returncode is None:
                send(process, signal.SIGKILL)
