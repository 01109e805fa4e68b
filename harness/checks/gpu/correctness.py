"""Stages that check results. They share the GPU."""

import re
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

from harness import CORES
from harness.checks.accuracy import FLAGS, checked, criteria, verdicts
from harness.processes import Failure
from harness.session import last_line

from .check import Check

FP32_ONLY = ("cases", "-strict")
KERNEL_TESTS, API_TESTS, ALLOCATION_TESTS = "test-cuda-main", "test-unstall-main", "test-unstall-allocations"
# The modules whose tests go by the clock on the wall, and so must be neither starved nor paused.
IMPATIENT = ("process::", "machines::")
QUICK = {"UNSTALL_TEST_QUICK": "1"}
# The processes that share the kernel tests under the sanitizer. Beside the other stages on an H200, six took 86 s.
SANITIZERS = 6
# Between them, these use each instruction and limit in which sm_75 differs.
T4_TESTS = """gemm::products_ gemm::batches_of gemm::three gemm::groups eight_bit::sums eight_bit::conv few_rows::sixteen
    few_rows::exact packed::many_rows packed::norms attention::a_nan attention::wide_heads attention::the_exact
    chain::a_perceptron select:: fourier::fixed map::every_float map::approximate"""


def verify(check: Check, names: list[str]) -> None:
    """Expected outputs in fp32 and fp16, from the graph executor, and the same bits from plain launches."""

    def one(job: str) -> None:
        results = checked(check, *job.split())
        executors = {result["executor"] for result in results}
        sets, error = sum(result["sets"] for result in results), max(result["error"] for result in results)
        text = f"{sets} calls, error {error:.1e}, executor {' and '.join(sorted(executors))}"
        if excused := sum(result["excused"] for result in results):
            text += f", {excused} detections excused"
        check.report("verify", job, "plain" not in executors, text)

    jobs = [f"{name} fp16" for name in names if not name.endswith(FP32_ONLY)] + [f"{name} fp32" for name in names]
    check.each("verify", jobs, one)


def run_tests(check: Check, binary: str, prefix: list[object], *filters: str, **variables: str) -> tuple[bool, str]:
    """Whether they passed, and their count or the names of those that failed."""
    command = [*prefix, check.packed / binary, "--test-threads", CORES, *filters]
    status, output, errors = check.run(command, 600, False, True, UNSTALL_REQUIRE_GPU="1", **variables)
    if not status and (summary := re.search(r"\d+ passed", output)):
        return True, summary[0]
    failed = re.findall(r"^test (\S+) \.\.\. FAILED", output, re.MULTILINE)
    return False, " ".join(failed)[:400] or last_line(output + errors)


def listed_tests(check: Check, binary: str) -> list[str]:
    return re.findall(r"^(\S+): test$", check.output([check.packed / binary, "--list"], slot=False), re.MULTILINE)


def kernel_tests(check: Check) -> tuple[bool, str]:
    return check.once(KERNEL_TESTS, lambda: run_tests(check, KERNEL_TESTS, []))


def t4(check: Check, _names: list[str]) -> None:
    """The kernels of sm_75, through PTX."""
    variables = {"UNSTALL_IMITATE": "sm_75", **QUICK}
    check.report("t4", KERNEL_TESTS, *run_tests(check, KERNEL_TESTS, [], *T4_TESTS.split(), **variables))


def tests(check: Check, names: list[str]) -> None:
    """The test binaries. The allocation test then makes its long run alone."""
    links = check.work / "tested"

    def provide(name: str) -> None:
        folder = check.model(name)
        if name.startswith("gpt2") and not (folder / "generation").exists():
            check.output([sys.executable, "workloads/generate.py", folder], slot=False, OMP_NUM_THREADS="4")
        Path(links, name).symlink_to(folder)

    def provide_all() -> str:
        shutil.rmtree(links, ignore_errors=True)
        links.mkdir()
        check.each("export", names, provide)
        return str(links)

    def module(name: str) -> None:
        models = {"UNSTALL_WORKLOADS": check.once(links, provide_all)} if name == "workloads::" else {}
        with check.processes.alone() if name in IMPATIENT else nullcontext():
            check.report("tests", f"{API_TESTS} {name}", *run_tests(check, API_TESTS, [], name, **models))

    def one(binary: str) -> None:
        if binary == KERNEL_TESTS:
            result = kernel_tests(check)
        elif binary == ALLOCATION_TESTS:
            # Its kernels are compiled beside the others. The long run watches the whole card's memory.
            if (result := run_tests(check, binary, [], UNSTALL_TEST_CALLS="100"))[0]:
                with check.processes.alone():
                    result = run_tests(check, binary, [], UNSTALL_TEST_CALLS=str(check.flags.calls))
        elif binary == API_TESTS:
            # Its tests take the GPU one at a time, so each module gets a process.
            modules = {f"{name.partition('::')[0]}::" for name in listed_tests(check, binary)}
            return check.each("tests", sorted(modules), module)
        else:
            result = run_tests(check, binary, [])
        check.report("tests", binary, *result)

    if not (binaries := sorted(path.name for path in check.packed.glob("test-*"))):
        raise Failure("the pack has no test binaries")
    check.each("tests", binaries, one)


def scripts(check: Check, stage: str, runs: dict[str, list[object]]) -> None:
    """Runs programs of scripts/, each with its own folder of cases. Any later --device replaces the check's."""

    def one(name: str) -> None:
        script, *arguments = runs[name]
        paths = ["--unstall", check.packed / "unstall", "--cases", check.work / stage / name, "--device", check.device]
        status, output, errors = check.run([sys.executable, f"scripts/{script}.py", *paths, *arguments], 900)
        check.report(stage, name, status == 0, last_line(output or errors))
        for line in output.splitlines()[:-1][:8] if status else ():
            check.report(stage, name, None, line[:240])

    check.each(stage, runs, one)


def operators(check: Check, _names: list[str]) -> None:
    """ONNX's node tests, and single operators at varying sizes against onnxruntime."""
    scripts(check, "operators", {"conformance": ["conformance", "--no-float64"], "differential": ["differential"]})


def faults(check: Check, _names: list[str]) -> None:
    """The models that once went wrong, in every precision and on both kinds of tensor core."""
    runs: dict[str, list[object]] = {
        mode: ["regressions", "faults", "--jobs=4", "--", "--both-executors", *flags]
        for mode, flags in FLAGS.items()
        if mode != "cpu"
    }
    scripts(check, "faults", runs)


def exports(check: Check, _names: list[str]) -> None:
    """Small models of the kinds that exporters and quantisers write."""
    scripts(check, "exports", {"fp32": ["regressions", "exports", "--", "--both-executors"]})


def random_graphs(check: Check, count: int, seed: int, *flags: object) -> list[object]:
    return ["regressions", "graphs", "--count", count, "--seed", check.flags.seed + seed, *flags]


def graphs(check: Check, _names: list[str]) -> None:
    """Random graphs: half in fp32, and half in fp16 with products for tensor cores."""
    half = check.flags.graphs // 2
    narrow = random_graphs(check, half, 1, "--tensor-cores", "--", "--precision=fp16")
    scripts(check, "graphs", {"fp32": random_graphs(check, check.flags.graphs - half, 0), "fp16": narrow})


def cpu_graphs(check: Check, _names: list[str]) -> None:
    """Random graphs on the CPU."""
    scripts(check, "cpu-graphs", {"fp32": random_graphs(check, check.flags.cpu_graphs, 2, "--device=cpu")})


def memcheck(check: Check, names: list[str]) -> None:
    """compute-sanitizer over the kernel tests and over whole models."""
    sanitizer: list[object] = ["compute-sanitizer", "--error-exitcode", 9, "--report-api-errors", "no"]

    def kernels() -> None:
        def share(first: int) -> None:
            result = run_tests(check, KERNEL_TESTS, sanitizer, "--exact", *every[first::SANITIZERS], **QUICK)
            check.report("memcheck", f"{KERNEL_TESTS} {first + 1}/{SANITIZERS}", *result)

        every = listed_tests(check, KERNEL_TESTS)
        kernel_tests(check)
        check.each("memcheck", range(SANITIZERS), share)

    def one(name: str) -> None:
        # Each runs without the sanitizer first, which compiles its kernels.
        if name == KERNEL_TESTS:
            return kernels()
        verdicts(check, name, mode := "fp32" if name.endswith(FP32_ONLY) else "fp16")
        command = check.command("verify", check.model(name), *criteria(check, name, mode))
        status, output, errors = check.run([*sanitizer, *command])
        check.report("memcheck", name, status == 0, last_line(errors + output).strip("= "))

    # The sanitizer fails a program that makes no CUDA call, as a library's unit tests do.
    check.each("memcheck", [KERNEL_TESTS] * (check.packed / KERNEL_TESTS).exists() + names, one)
