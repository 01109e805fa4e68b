"""The stage for the Python package, which `pack` installs beside pytest."""

import json
import os
import sys

from .session import Failure, Session, last_line
from .timing import bench


def python(session: Session, name: str) -> None:
    """The Python tests, and the cost and the results of calls through unstall.torch."""
    path = os.pathsep.join(filter(None, [str(session.packed / "site"), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "UNSTALL_CACHE": str(session.work / "cache"), "UNSTALL_REQUIRE_GPU": "1"}
    tests = [sys.executable, "-m", "pytest", "--quiet", "--ignore=python/tests/test_ray.py"]
    status, output, errors = session.run(tests, 120, **variables)
    session.report("python", "tests", status == 0, last_line(output or errors))

    rust = bench(session, name, "--shapes", "opt")["p50_us"]
    measure = [sys.executable, "python/tests/measure_torch.py", session.model(name)]
    status, output, errors = session.run(measure, 120, **variables)
    if status:
        raise Failure(last_line(errors))
    got = json.loads(output)
    text = (
        f"{got['call_us']:.1f} us, or {got['stream_us']:.1f} waiting on the stream; Rust {rust:.1f} (at most 20 less)"
    )
    session.report("python", name, got["call_us"] <= rust + 20, text)
    text = f"returns in {got['queued_us']:.0f} us at worst behind {got['queue_ms']:.0f} ms of work (under 200)"
    session.report("python", name, got["queued_us"] < 200 and got["queue_ms"] >= 100, text)
    text = f"{got['wrong']} of 1,000 calls on two streams differ; cosine with PyTorch {got['cosine']:.6f}"
    session.report("python", name, got["wrong"] == 0 and got["cosine"] >= 0.999, text)
