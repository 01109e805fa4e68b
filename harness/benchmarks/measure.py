"""One run of scripts/benchmark: everything is prepared side by side, and each thing is timed alone."""

import json
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from harness import CORES
from harness.checks.accuracy import checked
from harness.session import Session

from . import ours
from .cases import SLOW, Case
from .results import Result

# A peer of the field suite is built in fp32 first, and all of them together would not fit on the card.
FIELD_PEERS = threading.Semaphore(max(1, CORES // 2))


def serve(session: Session, module: str, *arguments: object, threads: int = 1) -> Any:
    variables = {
        "TORCHINDUCTOR_CACHE_DIR": str(session.work / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": str(threads),
    }
    command = [sys.executable, "-W", "ignore", "-m", f"harness.peers.{module}", *arguments]
    output = session.output(command, seconds=1800, gated=True, slot=False, OMP_NUM_THREADS="1", **variables)
    return json.loads(output.splitlines()[-1])


def ceilings(session: Session, case: Case) -> Any:
    return {} if case.mode == "cpu" else session.once("ceilings", lambda: serve(session, "serve", "ceilings"))


def time_peer(session: Session, case: Case, model: str) -> Any:
    if case.mode == "cpu":
        folder, threads = session.model(model), ["--threads", case.row.removeprefix("cpu")]
        flags = ["--inputs", folder / "test_data_set_0", *threads, *ours.timing_flags(case)]
        return serve(session, "cpu", folder / "model.onnx", *flags)
    flags = [case.workload, *(f"{name}={size}" for name, size in case.changes.items()), *ours.timing_flags(case)]
    if case.kind == "field":
        with FIELD_PEERS:
            return serve(session, "serve", "field", *flags, threads=2)
    exact = ["--fp32"] * (case.mode == "fp32")
    return serve(session, "serve", "zoo", *flags, *exact, threads=4 if case.workload in SLOW else 1)


def measure(
    session: Session, cases: list[Case], exporter: str, layers: bool, recorded: Mapping[Case, Result] | None
) -> list[Result]:
    """Times the peers too, unless `recorded` has their times. Each row goes to results.jsonl once it is measured."""
    job_of = {case: job for job in ours.jobs(cases, exporter) for case in job.cases}
    results = []

    def one(case: Case) -> None:
        job = job_of[case]

        def peer() -> Any:
            return time_peer(session, case, job.model) if case.has_peer else {}

        def us() -> Result:
            checked(session, job.model, job.mode)
            return session.once(job, lambda: ours.measure(session, job, layers))[job.cases.index(case)]

        if recorded is None:
            with ThreadPoolExecutor() as pool:
                parts = pool.submit(ceilings, session, case), pool.submit(peer)
                result = replace(us(), **parts[0].result(), **parts[1].result())
        else:
            result = us().with_peer_of(recorded.get(case))
        results.append(result)
        session.log("results.jsonl", result.line())
        session.report("benchmark", case, True, result.summary())
        print(session.rows[-1], flush=True)

    session.export(job.model for job in job_of.values())
    session.each("benchmark", cases, one)
    return results
