"""Stages for quantised forms of the field suite's models."""

import sys
import time
from pathlib import Path

import numpy as np

from harness.benchmarks.cases import Case
from harness.benchmarks.ours import Job
from harness.layout import read_tensors

from .check import Check

# The most that each form may take of the unquantised model's time in fp16, on an H100.
LIMITS = {
    "resnet50": {"int8": 0.65},
    "bert_large": {"int8": 0.7, "dynamic": 0.8, "fp8": 0.7},
    "dit": {"fp8": 0.7},
    "llama1b": {"int4": 0.6},
    "yolov8n": {"int8": 1.0},
}
# The most that we may differ from onnxruntime on a quantised file, over what quantising changed.
DAMAGE = 1.2
# The most memory that its weights may take, over its file's size, and the most time to load, over the original's.
WEIGHTS, LOADING = 1.15, 2.0
# How far the memory that `inspect` reports may be from what an engine holds.
REPORTED = 0.02
# The rows at which weights that stay packed must be no slower than fp16.
MANY_ROWS = {"llama1b-int4": "field-prefill"}


def distance(got: np.ndarray, want: np.ndarray) -> float:
    got, want = got.astype(np.float64), want.astype(np.float64)
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def variants(name: str) -> list[str]:
    workload = name.partition("-")[0]
    return [f"{workload}-{form}" for form in LIMITS[workload]]


def quantise(check: Check, variant: str) -> Path:
    workload, _, form = variant.partition("-")
    source, folder = check.model(f"{workload}-field"), check.work / "models" / variant

    def make() -> Path:
        if not (folder / "profile.json").exists():
            check.output([sys.executable, "workloads/quantise.py", form, source, folder], seconds=900, slot=False)
        return folder

    return check.once(variant, make)


def loading(folder: Path) -> list[object]:
    return [folder / "model.onnx", "--profile", folder / "profile.json", "--precision", "fp16"]


def quantised(check: Check, name: str) -> None:
    """Each quantised form against onnxruntime's results, the unquantised model's time, and the size of its file."""
    workload, source = name.partition("-")[0], check.model(name)

    def timed(variant: str, row: str, limit: float) -> int:
        job = Job(name, (Case(workload, row),))
        report = check.bench(variant, *job.flags(source))
        us, plain = report["p50_us"], check.once(job, lambda: job.bench(check))["p50_us"]
        text = f"{row} {us:.1f} us, {us / plain:.2f} of fp16's {plain:.1f} (at most {limit})"
        check.report("quantised", variant, us <= limit * plain, text)
        return int(report["memory"]["weights"])

    def one(variant: str) -> None:
        folder = quantise(check, variant)
        model, *flags = loading(folder)
        run = ["run", model, folder / "test_data_set_0", *flags, "--out", folder / "results"]
        check.output(check.command(*run), seconds=900)
        output, want = next(iter(read_tensors(folder, "output").items()))
        error = distance(np.load(folder / "results/0.npz")[output], want)
        damage = distance(want, read_tensors(source, "output")[output])
        check.report("quantised", variant, error <= DAMAGE * damage, f"error {error:.1e}; quantising cost {damage:.1e}")

        weights = timed(variant, "field", LIMITS[workload][variant.partition("-")[2]])
        size = sum(file.stat().st_size for file in folder.glob("model.*"))
        text = f"weights {weights / 1e6:.1f} MB, {weights / size:.2f} of the file (at most {WEIGHTS})"
        check.report("quantised", variant, weights <= WEIGHTS * size, text)
        if variant in MANY_ROWS:
            timed(variant, MANY_ROWS[variant], 1.0)

    check.each("quantised", variants(name), one)


def quantised_load(check: Check, name: str) -> None:
    """The time to load and to inspect each quantised form, with a full kernel cache, and the memory that is reported."""

    def seconds(folder: Path) -> tuple[float, float, float]:
        """Of a load and of `inspect`, and the latter's memory over the former's."""
        check.output(check.command("build", *loading(folder)), seconds=900)
        with check.processes.alone():
            loaded = check.unstall("bench", *loading(folder), "--shapes", "min", "--iterations", 1, "--warm-up", 0)
            began = time.monotonic()
            inspected = check.unstall("inspect", *loading(folder))
            took = time.monotonic() - began
        told, held = (
            sum(own["memory"][part] for part in ("weights", "arena", "scratch")) for own in (inspected, loaded)
        )
        return loaded["ready_ms"] / 1000, took, told / held

    def one(variant: str) -> None:
        load, inspect, share = seconds(quantise(check, variant))
        plain_load, plain_inspect, _ = check.once(("load", name), lambda: seconds(check.model(name)))
        passed = load <= LOADING * plain_load and inspect <= LOADING * max(plain_load, plain_inspect)
        text = f"load {load:.2f} s, inspect {inspect:.2f} s; the original's {plain_load:.2f} and {plain_inspect:.2f}"
        check.report("quantised-load", variant, passed, text)
        check.report(
            "quantised-load", variant, abs(share - 1) <= REPORTED, f"inspect reports {share:.3f} of the memory"
        )

    check.each("quantised-load", variants(name), one)
