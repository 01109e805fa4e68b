"""Stages that measure, in fp16. Each function takes one model, and has the machine to itself while it times."""

import json
import re
import statistics
import sys
import tempfile
from typing import Any

from harness.checks.accuracy import criteria, verdicts
from harness.processes import Failure
from harness.session import Session, last_line

from .rows import SLOWER

# PyTorch's fixed-shape CUDA graph on an H100, in microseconds, at the optimal shape: see workloads/README.md.
PEER = {"tcn": 164, "minilm": 284, "bert": 789, "gpt2": 269, "resnet50": 633, "detector": 1035, "unet": 4228}
SPEED_LIMIT = {"detector": 1.0}
# The most that the median and the worst first call may cost, over a later call.
FIRST_CALL = {"resnet50": (1.05, 1.5), "unet": (1.05, 1.5), "detector": (1.5, 1.5)}
# Seconds with a cold and with a warm kernel cache.
LOAD = {"bert": (30, 3), "unet": (60, 5)}
# NVRTC also keeps what it compiles in the driver's cache, where a cold load would find it.
NO_DRIVER_CACHE: dict[str, Any] = {"CUDA_CACHE_DISABLE": "1"}
# The name of the timestep, and the most that the first call after a change of size may cost, over the second.
RESIZE = {"unet": ("timestep", 1.05), "sd15": ("time", 1.02)}
# Between two timings of the same kernels.
NOISE = 1.02
ARENA_BYTES = {"unet": 4e9, "maskrcnn": 4e9}


def unet_shapes(batch: int, height: int, width: int, time: str = "timestep") -> str:
    latent, image = f"{height // 8}x{width // 8}", f"{height}x{width}"
    return f"sample:{batch}x4x{latent},{time}:1,text:{batch}x77x768,control:{batch}x3x{image}"


WIDE = {
    "resnet50": ["image:1x3x128x160", "image:8x3x224x224", "image:24x3x448x480"],
    "unet": [unet_shapes(1, 128, 192), unet_shapes(2, 512, 512), unet_shapes(4, 1024, 960)],
}


def workload(name: str) -> str:
    return name.partition("-")[0]


def bench(session: Session, name: str, *flags: object, **options: Any) -> Any:
    if options.get("wide", True):
        verdicts(session, name, "fp16")  # It compiles the same kernels.
    return session.bench(name, "--precision", "fp16", "--duration", 0.25, "--warm-up", 50, *flags, **options)


def speed(session: Session, name: str) -> None:
    """The optimal shape against PyTorch's, the graph against plain launches, and the arena against the live peak."""
    model = workload(name)
    # A detector's work depends on its image; the first test set has the optimal shape.
    flags = ["--inputs", session.model(name) / "test_data_set_0"] if model == "detector" else ["--shapes", "opt"]
    report = bench(session, name, *flags, "--compare", *(["--io", "mapped"] if model == "decoder" else []))
    p50, p99 = report["p50_us"], report["p99_us"]
    text = f"p50 {p50:.1f} us, p99 {p99:.1f}, submit {report['submit_us']:.1f}"
    if model == "decoder":
        session.report("speed", name, p50 <= 12 and p99 <= 20, f"{text}, host to host (at most 12 and 20)")
    elif model in PEER:
        ratio, limit = p50 / PEER[model], SPEED_LIMIT.get(model, 1.5)
        session.report("speed", name, ratio <= limit, f"{text}: {ratio:.2f} of PyTorch's {PEER[model]}")
    else:
        session.report("speed", name, None, text)
    for row in report["rows"]:
        if row["executor"] == "plain" != report["executor"]:
            gain = row["p50_us"] / p50
            passed = gain >= 1.25 if model == "tcn" else None
            session.report("graph", name, passed, f"plain launches {row['p50_us']:.1f} us: {gain:.2f} times")
    arena, peak = report["memory"]["arena"], report["memory"]["peak_live"]
    fits = arena <= ARENA_BYTES[model] if model in ARENA_BYTES else arena <= 1.25 * peak if model == "bert" else None
    session.report("arena", name, fits, f"{arena / 1e6:.1f} MB, {arena / max(peak, 1):.2f} of the live peak")


def first_call(session: Session, name: str) -> None:
    """First calls at 64 random shapes, in the middle one of three fresh processes. The last is drawn in NAME.svg."""
    flags = ["--shapes", "random", "--plot", session.out / f"{workload(name)}.svg"]
    reports = [bench(session, name, *flags, "--seed", seed) for seed in range(3)]
    keys = ("p50", "max", "later_max")
    p50, worst, later = (statistics.median(r["first_call_ratio"][key] for r in reports) for key in keys)
    growth = max(abs(r["device_memory_change"] or 0) for r in reports)
    limits = FIRST_CALL.get(workload(name), (1.1, 1.5))
    each = " ".join(f"{r['first_call_ratio']['max']:.2f}" for r in reports)
    text = f"median {p50:.3f}, worst {worst:.2f} ({each}), worst later {later:.2f}, memory changed by {growth} bytes"
    session.report("first-call", name, p50 <= limits[0] and worst <= limits[1] and growth == 0, text)


def queue(session: Session, name: str) -> None:
    """The median time in submit behind 100 ms of queued work."""
    shapes = ["min", "opt", "max"] if workload(name) == "arange" else ["opt"]
    flags = [*(f"--shapes={shape}" for shape in shapes), "--behind", 100, "--iterations", 15]
    rows = bench(session, name, *flags)["rows"]
    limit, times = 50 if workload(name) == "arange" else 100, [row["submit_us"] for row in rows]
    passed = max(times) < limit and all(row["executor"] == "graph" and row["p50_us"] > 9e4 for row in rows)
    session.report("queue", name, passed, f"{', '.join(f'{time:.1f}' for time in times)} us (under {limit})")


def load(session: Session, name: str) -> None:
    """The time until a context is ready, with an empty kernel cache and with a full one, and that of the baseline."""
    session.model(name)
    flags = ["--precision", "fp16", "--shapes", "min", "--iterations", 1]

    def seconds(program: str) -> tuple[float, float]:
        with tempfile.TemporaryDirectory(dir=session.work) as cache, session.processes.alone():
            options = {"program": session.packed / program, "UNSTALL_CACHE": cache, **NO_DRIVER_CACHE}
            cold, *warm = (session.bench(name, *flags, **options)["ready_ms"] / 1000 for _ in range(4))
        return cold, statistics.median(warm)

    (cold, warm), limits = seconds("unstall"), LOAD.get(workload(name))
    passed = cold <= limits[0] and warm <= limits[1] if limits else None
    session.report("load", name, passed, f"cold {cold:.1f} s, warm {warm:.2f} s")
    if (session.packed / "baseline").exists():
        for kind, ours, theirs in zip(("cold", "warm"), (cold, warm), seconds("baseline"), strict=True):
            text = f"{kind} {ours:.2f} s, {ours / theirs:.3f} of the baseline's {theirs:.2f}"
            session.report("load", name, ours <= SLOWER * theirs, text)


def tune(session: Session, name: str) -> None:
    """What `--tune` gains and what it costs, and whether a second load repeats its choices and its bits."""
    folder, flags = session.model(name), ["--precision", "fp16", "--shapes", "opt", "--duration", 0.2]
    with tempfile.TemporaryDirectory(dir=session.work) as cache:
        with session.processes.alone():
            plain, tuned, again = (
                session.bench(name, *flags, *more, "--layers", UNSTALL_CACHE=cache, **NO_DRIVER_CACHE)
                for more in ([], *[["--tune"]] * 2)
            )
        verify = session.command("verify", folder, *criteria(session, name, "fp16"), "--tune", "--both-executors")
        session.output(verify, UNSTALL_CACHE=cache)
    first, second = ([layer["kernel"] for layer in report["layers"]] for report in (tuned, again))
    # The second load finds the first one's kernels in the cache.
    cold, more, warm = (report["ready_ms"] / 1000 for report in (plain, tuned, again))
    text = f"{tuned['p50_us']:.1f} us against {plain['p50_us']:.1f}; a cold load takes {cold:.1f} s"
    text += f", tuning {more:.1f} s more, and a later load {warm:.1f} s"
    session.report("tune", name, first == second and tuned["p50_us"] <= NOISE * plain["p50_us"], text)


def wide(session: Session, name: str) -> None:
    """The whole profile against engines built for one shape each."""
    shapes = WIDE[workload(name)]
    rows = bench(session, name, *(f"--shapes={shape}" for shape in shapes))["rows"]
    alone = [bench(session, name, "--shapes", shape, wide=False)["p50_us"] for shape in shapes]
    pairs = [(row["p50_us"], time) for row, time in zip(rows, alone, strict=True)]
    text = ", ".join(f"{a:.0f} / {b:.0f} us = {a / b:.2f}" for a, b in pairs)
    session.report("wide", name, all(a <= 1.15 * b for a, b in pairs), text)


def resize(session: Session, name: str) -> None:
    """One context at its smallest and largest shapes, and at a small change of a large one."""
    time, limit = RESIZE[workload(name)]
    shapes = ["min", "max", *(unet_shapes(2, 1024, width, time) for width in (1024, 960))]
    least, most, _, changed = bench(session, name, "--iterations", 2, *(f"--shapes={shape}" for shape in shapes))[
        "rows"
    ]
    ratio = changed["first_us"] / changed["second_us"]
    text = f"min {least['p50_us']:.0f} us, max {most['p50_us']:.0f} us; 1024x960 first {changed['first_us']:.0f} us"
    session.report("resize", name, ratio <= limit, f"{text}, {ratio:.3f} of the second")


def growth(session: Session, name: str) -> None:
    """What having no ranges costs, at 200 image sizes in rising order."""
    packed = session.packed / f"{name}.onnx"
    if name == "rapidocr" and not packed.exists():
        return session.report("growth", name, None, "skipped: pack it with --rapidocr")
    command = [
        session.packed / "growth",
        packed if packed.exists() else session.model(name) / "model.onnx",
        "fp16",
        1024,
    ]
    session.output(command)  # It fills the kernel cache.
    with session.processes.alone():
        output = session.output(command)
    found = re.search(r"grew, in (\[.*?\]) ms.*take ([\d.]+) of.*MB, ([\d.]+) times", output, re.DOTALL)
    assert found
    times, later, memory = map(json.loads, found.groups())
    passed = len(times) <= 10 and max(times, default=0) <= 100 and later <= 1.1 and memory <= 2
    text = (
        f"{len(times)} calls grew, in {times} ms; later calls {later} of those with ranges; memory {memory} of the need"
    )
    session.report("growth", name, passed, text)


def functions(session: Session, _names: list[str]) -> None:
    """The stand-alone functions against PyTorch's and torchvision's."""

    def compare(_: str) -> None:
        with session.processes.alone():
            status, output, errors = session.run([sys.executable, "workloads/ops.py", session.packed / "time_ops"])
        rows = re.findall(r"^\| (\w+) \| ([\d,]+) \| [\d,]+ \| ([\d.]+) \| ([\d.]+) \|", output, re.MULTILINE)
        for function, size, ours, theirs in rows:
            session.report("functions", function, float(ours) <= float(theirs), f"{size}: {ours} us, PyTorch {theirs}")
        if status or not rows:
            raise Failure(last_line(errors))

    session.each("functions", ["stand-alone"], compare)


def layers(session: Session, name: str) -> None:
    """The time of each kernel at the optimal shape, in layers.txt."""
    folder = session.model(name)
    flags = ["--profile", folder / "profile.json", "--precision", "fp16", "--shapes", "opt", "--duration", 0.1]
    command = session.command("bench", folder / "model.onnx", *flags, "--layers", "--gate")
    status, output, errors = session.run(command, gated=True)
    session.log("layers.txt", f"==== {name}\n{output}{errors}")
    session.report("layers", name, None if status == 0 else False, "see layers.txt")
