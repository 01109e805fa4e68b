"""What a run on a GPU machine shares: the exported models, the binaries, the clock and the table."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import ContextVar, copy_context
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypeVar

from harness import CORES
from harness.card import card
from harness.pack import unpack
from harness.processes import Failure, Processes, Slots

T = TypeVar("T")

# The commands of a lower rank get a slot first.
RANK = ContextVar("rank", default=0)
# Most commands compile on every core. So only some run at once, and they give way to the exports, which use one each.
SLOTS, NICENESS = max(2, CORES // 2), 15


@dataclass(frozen=True)
class Row:
    stage: str
    model: str
    verdict: str
    text: str

    def __str__(self) -> str:
        return f"{self.verdict:4} {self.stage:10} {self.model:16} {self.text}"


class Session:
    def __init__(self, work: Path, out: Path | None, seconds: float, device: str, sets: int) -> None:
        self.work, self.out, self.device, self.sets = work.resolve(), (out or work).resolve(), device, sets
        self.packed = self.work / "pack"
        self.start, self.stamp = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
        self.processes = Processes(seconds, lambda: device == "cpu" or card().is_quiet())
        self.rows: list[Row] = []
        self._slots = Slots(SLOTS)
        self._exporter = ThreadPoolExecutor(CORES)
        self._exports: dict[str, Future[Path]] = {}
        self._shared: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self.out.mkdir(parents=True, exist_ok=True)
        unpack(self.packed)
        # Paused processes must not outlive this one.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: self.processes.close())
        return self

    def __exit__(self, *_: object) -> None:
        self.processes.close()
        self._exporter.shutdown(cancel_futures=True)

    def seconds(self) -> float:
        return time.monotonic() - self.start

    def log(self, name: str, text: str) -> None:
        with self._lock, (self.out / name).open("a") as file:
            print(text, file=file)

    def report(self, stage: str, model: object, passed: bool | None, text: str) -> None:
        """Adds a row; `None` is a figure that has no target."""
        row = Row(stage, str(model), {True: "ok", False: "FAIL", None: "-"}[passed], text)
        self.rows.append(row)
        self.log("table.jsonl", json.dumps(asdict(row)))
        self.log("log.txt", f"[{self.seconds():4.0f} s] {row}")

    def run(
        self, command: Sequence[object], seconds: float = 300, gated: bool = False, slot: bool = True, **variables: str
    ) -> tuple[int, str, str]:
        """The status, output and errors of a command. For a `gated` one, see `Processes.open_gate`."""
        words, processes = [str(word) for word in command], self.processes
        slot = slot and not processes.is_alone()
        polite = ["nice", "-n", str(NICENESS)] if slot else []
        path = os.pathsep.join(filter(None, [str(self.packed / "site"), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": path, "UNSTALL_CACHE": str(self.work / "cache"), **variables}
        with self._slots.take(RANK.get()) if slot else nullcontext():
            began, talk = self.seconds(), processes.open_gate if gated else processes.listen
            status, output, errors = processes.run(polite + words, seconds, variables, talk)
        heading = f"$ {' '.join(words)}  # from {began:.1f} to {self.seconds():.1f} s, status {status}"
        self.log("log.txt", f"{heading}\n{output}{errors}")
        return status, output, errors

    def output(self, command: Sequence[object], **options: Any) -> str:
        """The output of a command that must succeed."""
        status, output, errors = self.run(command, **options)
        if status:
            raise Failure(last_line(errors or output))
        return output

    def command(self, *arguments: object, device: str | None = None, program: Path | None = None) -> list[object]:
        return [program or self.packed / "unstall", *arguments, "--device", device or self.device]

    def unstall(
        self, *arguments: object, device: str | None = None, program: Path | None = None, **options: Any
    ) -> Any:
        _, output, errors = self.run(self.command(*arguments, "--json", device=device, program=program), **options)
        if not output.strip():
            raise Failure(last_line(errors))
        return json.loads(output)

    def bench(self, name: str, *flags: object, wide: bool = True, **options: Any) -> Any:
        """Loads a model, with its whole profile if `wide`, beside the other commands, and times it alone."""
        folder = self.model(name)
        profile = ["--profile", folder / "profile.json"] if wide else []
        gated = not self.processes.is_alone()
        return self.unstall(
            "bench", folder / "model.onnx", *profile, *flags, *["--gate"] * gated, gated=gated, **options
        )

    def once(self, key: Hashable, work: Callable[[], T]) -> T:
        """Does `work` for the first caller with this key, and gives its result to all."""
        mine: Future[T] = Future()
        future = self._shared.setdefault(key, mine)
        if future is mine:
            try:
                mine.set_result(work())
            except Exception as error:  # noqa: BLE001 - every caller gets it.
                mine.set_exception(error)
        return future.result()

    def export(self, names: Iterable[str]) -> None:
        """Starts the exports that have not been started."""
        with self._lock:
            for name in names:
                if name not in self._exports:
                    self._exports[name] = self._exporter.submit(self._export, name)

    def _export(self, name: str) -> Path:
        folder, (workload, _, kind) = self.work / "models" / name, name.partition("-")
        if folder.exists():
            return folder
        partial = self.work / "partial" / name
        shutil.rmtree(partial, ignore_errors=True)
        command: list[object]
        if name == "cases":
            command = ["workloads/cases.py", partial]
        elif kind == "real":
            command = ["workloads/real.py", "export", workload, partial, "--halved", self.packed / workload]
        elif kind in ("field", "trained"):
            command = [f"workloads/{kind}.py", workload, partial]
        else:
            variant = ["--exporter", "legacy", "--strict"] if kind == "strict" else ["--exporter", kind]
            command = ["workloads/zoo.py", "export", workload, partial, *variant, "--sets", self.sets, "--unchecked"]
        hidden = {} if kind == "field" else {"CUDA_VISIBLE_DEVICES": ""}
        try:
            self.output(
                [sys.executable, "-W", "ignore", *command], seconds=600, slot=False, OMP_NUM_THREADS="2", **hidden
            )
        except Failure as failure:
            raise Failure(f"the export failed: {failure}") from None
        folder.parent.mkdir(exist_ok=True)
        return partial.rename(folder)

    def model(self, name: str) -> Path:
        """The folder of a model, once it has been exported."""
        self.export([name])
        return self._exports[name].result()

    def each(self, stage: str, items: Iterable[T], work: Callable[[T], object]) -> None:
        """Works on all the items at once. A failure costs only its own row."""

        def guarded(item: T) -> None:
            try:
                work(item)
            except Exception as error:  # noqa: BLE001
                self.report(stage, item, False, str(error) if isinstance(error, Failure) else repr(error))

        threads = [threading.Thread(target=copy_context().run, args=(guarded, item)) for item in items]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def finish(self) -> int:
        """Prints the count, and gives the exit status."""
        passed, failed = (sum(row.verdict == verdict for row in self.rows) for verdict in ("ok", "FAIL"))
        clock = f"{self.seconds():.0f} s, {self.processes.seconds_alone:.0f} of them timing"
        print(f"{passed} ok, {failed} failed, in {clock}; details are in {self.out / 'log.txt'}")
        return int(failed > 0)


def last_line(text: str) -> str:
    return (text.strip().splitlines() or ["no output"])[-1][:240]
