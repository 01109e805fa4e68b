"""Models, and what the tests check them against."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import unstall

ROOT = Path(__file__).resolve().parents[2]
TINY = ROOT / "workloads/tiny/model.onnx"
MODELS = Path(os.environ.get("UNSTALL_TEST_MODELS", ROOT / "target/models"))
MINILM = MODELS / "minilm-real/model.onnx"
TINY_PAD = {"ids": 0, "mask": 0}
TINY_DIMS = {"batch": (1, 4, 16), "seq": (1, 64, 256)}


def model(text: str) -> bytes:
    import onnx.parser

    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> {text}').SerializeToString()


DOUBLE = model("g (float[n, m] x) => (float[n, m] y) { y = Add(x, x) }")
NONZERO = model("g (float[n] x) => (int64[1, k] at) { at = NonZero(x) }")
LOOKUP = model("g (int64[n] at) => (float[n] y) <float[3] table = {10, 20, 30}> { y = Gather(table, at) }")
# Its second product reads numbers that fp16 cannot hold.
OVERFLOWING = model(
    "g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] v = {5e4, 4e4, 3e4, 6e4}, float[2, 2] w = {1, 2, 3, 4}>"
    "{ large = MatMul(x, v) y = MatMul(large, w) }"
)
COUNT = model("g (int64 n) => (int64[k] y) <int64 zero = {0}, int64 one = {1}> { y = Range(zero, n, one) }")
DIMS = {"n": (0, 4, 64)}
DOUBLE_DIMS = {**DIMS, "m": (1, 3, 8)}


def skip_without_gpu(reason: str) -> None:
    (pytest.fail if os.environ.get("UNSTALL_REQUIRE_GPU") == "1" else pytest.skip)(reason)


def need_gpu() -> None:
    try:
        unstall.Engine(LOOKUP, dims=DIMS, device="cuda")
    except unstall.UnavailableError as error:
        skip_without_gpu(str(error))


def reference(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def tokens(rng: np.random.Generator, batch: int, seq: int) -> dict[str, Any]:
    mask = np.arange(seq) < rng.integers(1, seq + 1, (batch, 1))
    return {"ids": rng.integers(0, 64, (batch, seq)), "mask": mask.astype(np.int64)}


def mixed(count: int) -> list[dict[str, Any]]:
    rng = np.random.default_rng(count)
    return [tokens(rng, int(rng.integers(1, 4)), round(256 ** rng.random())) for _ in range(count)]


def check_tiny(oracle: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
    for name, want in zip(("scores", "embedding"), oracle.run(None, dict(inputs)), strict=True):
        assert np.shape(outputs[name]) == want.shape
        np.testing.assert_allclose(outputs[name], want, atol=1e-4, rtol=1e-4)


def samples(page: str, section: str) -> str:
    """The Python blocks of a section of the manual, in order."""
    text = re.split(r"^## ", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    blocks = re.findall(r"```python\n(.*?)```", next(part for part in text if part.startswith(section)), re.DOTALL)
    assert blocks
    return "\n".join(blocks)


def run_samples(page: str, section: str, folder: Path, monkeypatch: pytest.MonkeyPatch, host: str = "") -> None:
    """Runs them where `model.onnx` is the bundled model, and the server is at `host`."""
    (folder / "model.onnx").symlink_to(TINY)
    monkeypatch.chdir(folder)
    program = samples(page, section).replace("localhost:8000", host)
    exec(compile(program, page, "exec"), {"__name__": "__main__"})  # noqa: S102
