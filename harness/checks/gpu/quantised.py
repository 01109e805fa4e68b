"""Stages for quantised models."""

import sys
import time
from pathlib import Path

import numpy as np

from harness.benchmarks.cases import Case
from harness.benchmarks.ours import Job
from harness.layout import read_tensors
from harness.models.field.points import POINTS

from .check import Check

# The most that each form may take of the unquantised model's time in fp16, on an H100.
LIMITS = {
    "resnet50": {"int8": 0.65},
    "bert_large": {"int8": 0.7, "dynamic": 0.8, "fp8": 0.7},
    "dit": {"fp8": 0.7},
    "llama1b": {"int4": 0.6},
    "yolov8n": {"int8": 1.0},
    "convnext": {"int8": 1.0},
    "efficientnet": {"int8": 1.0},
    "regnet": {"int8": 1.0},
    "t5": {"int8": 1.0},
}
# The most that we may differ from onnxruntime on a quantised file, over what quantising changed.
DAMAGE = 1.2
# The most memory that its weights may take, over its file's size, and the most time to load, over the original's.
WEIGHTS, LOADING = 1.15, 2.0
# How far the memory that `inspect` reports may be from what an engine holds.
REPORTED = 0.02
# The rows at which weights that stay packed must be no slower than fp16.
MANY_ROWS = {"llama1b-int4": "field-prefill"}
# With trained weights in fp8: the least cosine of an embedding with that of fp32, and the most perplexity over fp32's.
COSINE, PERPLEXITY = 0.99, 1.03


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


def first_output(check: Check, folder: Path, precision: str) -> tuple[np.ndarray, np.ndarray]:
    """Ours for the first test set, and the expected one."""
    flags = ["--profile", folder / "profile.json", "--precision", precision, "--out", folder / "results"]
    check.output(check.command("run", folder / "model.onnx", folder / "test_data_set_0", *flags), seconds=900)
    name, want = next(iter(read_tensors(folder, "output").items()))
    return np.load(folder / "results/0.npz")[name], want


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
        got, want = first_output(check, folder, "fp16")
        error, damage = distance(got, want), distance(want, next(iter(read_tensors(source, "output").values())))
        check.report("quantised", variant, error <= DAMAGE * damage, f"error {error:.1e}; quantising cost {damage:.1e}")

        weights = timed(variant, next(iter(POINTS[workload])), LIMITS[workload][variant.partition("-")[2]])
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


def trained(check: Check, name: str) -> None:
    """Trained weights on real inputs: int8's top classes, and fp8's embeddings and perplexity. It needs Hugging Face."""
    folder = check.model(name)
    got, want = first_output(check, folder, "fp16" if name == "resnet50-trained" else "fp8")
    if name == "resnet50-trained":
        kept, leads = got.argmax(1) == want.argmax(1), np.diff(np.sort(want)[:, -2:])[:, 0]
        passed = kept.all()
        text = f"{kept.sum()} of {kept.size} top classes, {distance(got, want):.3f} from onnxruntime"
        text += "".join(f"; one that differs leads by {lead:.3f}" for lead in leads[~kept])
    elif name == "minilm-trained":
        mask = read_tensors(folder, "input")["attention_mask"][..., None]
        ours, theirs = ((tokens * mask).sum(1) for tokens in (got, want))
        least = ((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min()
        passed, text = least > COSINE, f"the least cosine of {len(ours)} is {least:.4f} (above {COSINE})"
    else:
        ours, theirs = np.exp(got.mean()), np.exp(want.mean())
        passed = ours <= PERPLEXITY * theirs
        text = f"perplexity {ours:.3f} against {theirs:.3f} (at most {PERPLEXITY} times)"
    check.report("trained", name, bool(passed), text)
