"""Stages that hold the benchmark's rows to their limits. `scripts/benchmark render` takes their results.jsonl."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import inf
from statistics import geometric_mean
from typing import Any

from harness.benchmarks import ours
from harness.benchmarks.cases import FIELD, SMALL, Case
from harness.benchmarks.measure import ceilings, time_peer
from harness.benchmarks.results import Result, recorded
from harness.checks.accuracy import FLAGS, checked
from harness.session import RANK

from .check import Check

# A row may take this much of its recorded time, or of the baseline's.
SLOWER = 1.03
# The most that the field suite may take of its peers' time, and the rows of that mean.
FIELD_MEAN = 0.55
IN_THE_MEAN = [case for case in FIELD if case.has_peer and case.workload != "llama1b" and case.row != "field-untuned"]
# The most that these rows may take of their peer's time. For any other of the field suite, it is all of it.
SHARES = {"field-untuned": 0.9, "fp32": 0.5}
# The most that the kernels for cards before Hopper may take of Hopper's own.
MMA = 1.7
# In microseconds, on an H100.
FIELD_LIMITS = {"dit field": 8900, "bert_large field": 16000, "sd15 field-large": 29000, "llama1b field-prefill": 9000}
LAST = 1000


def time_rows(
    check: Check, stage: str, cases: list[Case], names: list[str], judge: Callable[[ours.Job, list[Result]], None]
) -> None:
    record, exporter = recorded(), check.flags.exporter

    def runs_peer(case: Case) -> bool:
        return case.has_peer and (check.flags.peers == "all" or (check.flags.peers == "new" and case not in record))

    def peer_figures(case: Case, model: str) -> dict[str, Any]:
        return {**time_peer(check, case, model), **ceilings(check, case), "peer_recorded": False}

    def one(job: ours.Job) -> None:
        with ThreadPoolExecutor() as pool:
            peers = {case: pool.submit(peer_figures, case, job.model) for case in filter(runs_peer, job.cases)}
            results = [row.with_peer_of(record.get(row.case)) for row in ours.measure(check, job, check.flags.layers)]
        for case, peer in peers.items():
            if error := peer.exception():
                check.report(stage, case, False, f"the peer failed: {error}")
            else:
                results = [replace(row, **peer.result()) if row.case == case else row for row in results]
        # A wrong result gets a row of its own. Its times are still shown, but are not for the page.
        check.each(stage, [job], lambda _: keep(job, results))
        judge(job, results)

    def keep(job: ours.Job, results: list[Result]) -> None:
        checked(check, job.model, job.mode)
        for result in results:
            check.log("results.jsonl", result.line())

    wanted = [case for case in cases if case.model(exporter) in names and (case.mode == "cpu" or check.device != "cpu")]
    check.each(stage, ours.jobs(wanted, exporter), one)


def time_baseline(check: Check, job: ours.Job) -> list[float]:
    """The other binary may have no gate, so it fills its cache with a run of its own, and then loads alone."""
    program, cache = check.packed / "baseline", str(check.work / "baseline-cache")
    if job.mode != "cpu":
        folder = check.model(job.model)
        flags = [folder / "model.onnx", "--profile", folder / "profile.json", *FLAGS[job.mode]]
        check.output(check.command("build", *flags, program=program), seconds=900, UNSTALL_CACHE=cache)
    with check.processes.alone():
        return [row["p50_us"] for row in job.bench(check, program=program, UNSTALL_CACHE=cache)["rows"]]


def rows(check: Check, names: list[str]) -> None:
    """The small workloads' rows against their recorded times, and against the baseline if the pack has one."""
    record, has_baseline = recorded(), (check.packed / "baseline").exists()
    times: dict[Case, float] = {}

    def judge(job: ours.Job, results: list[Result]) -> None:
        kept = []
        for result in results:
            times[result.case] = result.us
            if result.row in SHARES and result.ratio:
                limit = SHARES[result.row]
                check.report("rows", result.case, result.ratio <= limit, f"{result.summary()} (at most {limit})")
            if (before := record.get(result.case)) and before.machine == result.machine:
                kept.append(result.us <= SLOWER * before.us)
                text = f"{result.us / before.us:.3f} of the recorded {before.us:.1f}; {result.summary()}"
                # The baseline runs on the same machine, so it has the last word.
                check.report("rows", result.case, kept[-1] or (None if has_baseline else False), text)
            else:
                kept.append(before is None)
                check.report("rows", result.case, None, f"{result.summary()}; none is recorded for {result.machine}")
        if has_baseline:
            # What the record has confirmed waits for every other stage.
            RANK.set(LAST if all(kept) else RANK.get())
            check.each("baseline", [job], lambda _: compare(results, time_baseline(check, job)))

    def compare(results: list[Result], baseline: list[float]) -> None:
        for result, us in zip(results, baseline, strict=True):
            text = f"{result.us / us:.3f}: {result.us:.1f} us against {us:.1f}"
            check.report("baseline", result.case, result.us <= SLOWER * us, text)

    time_rows(check, "rows", SMALL, names, judge)
    for case, us in times.items():
        if case.row == "mma" and (wgmma := times.get(Case(case.workload, "opt"))):
            check.report("rows", case, us <= MMA * wgmma, f"{us / wgmma:.2f} times wgmma's time (at most {MMA})")


def field(check: Check, names: list[str]) -> None:
    """The field suite: each model's error, and its times against PyTorch's."""
    ratios = []

    def judge(_job: ours.Job, results: list[Result]) -> None:
        (result,) = results
        limit = result.peer_us and min(
            SHARES.get(result.row, 1) * result.peer_us, FIELD_LIMITS.get(str(result.case), inf)
        )
        text = f"{result.summary()}{f' (at most {limit:.0f})' if limit else ''}, error {result.error:.1e}"
        check.report("field", result.case, result.us <= limit if limit else None, text)
        if result.ratio and result.case in IN_THE_MEAN:
            ratios.append(result.ratio)

    time_rows(check, "field", FIELD, names, judge)
    if ratios:
        mean, count = geometric_mean(ratios), len(IN_THE_MEAN)
        text = f"{mean:.3f} over {len(ratios)} of {count} rows, without Llama (at most {FIELD_MEAN})"
        check.report("field", "geometric mean", mean <= FIELD_MEAN if len(ratios) == count else None, text)
