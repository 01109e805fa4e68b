"""Published packages give onnxruntime's results with one added line. `programs.py` has what is run.

Those that are not installed are skipped. `scripts/test` installs the first two, and with `--full` the rest.
"""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import MODELS

import unstall

PACKAGES = {"rapidocr": [], "fastembed": [], "silero_vad": ["torch"], "ultralytics": ["torch"], "whisper": ["torch"]}


@pytest.mark.parametrize("name", PACKAGES)
def test_a_package_gives_onnxruntimes_results(name, tmp_path, monkeypatch):
    # The results to match are from the CPU provider, which has no TF32.
    monkeypatch.setenv("UNSTALL_ORT_PRECISION", "native")
    for package in [name.replace("whisper", "optimum"), *PACKAGES[name]]:
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    (folder := MODELS / "packages" / name).mkdir(parents=True, exist_ok=True)
    program = [sys.executable, Path(__file__).with_name("programs.py"), name, folder]
    if not (folder / "prepared").exists():
        subprocess.run([*program, "prepare"], check=True)
        (folder / "prepared").touch()
    runs = {
        runtime: subprocess.Popen([*program, runtime, tmp_path / runtime]) for runtime in ("onnxruntime", "unstall")
    }
    assert [run.wait() for run in runs.values()] == [0, 0]
    theirs, ours = (np.load(tmp_path / f"{runtime}.npz") for runtime in runs)
    assert ours.files == theirs.files
    for key in theirs:
        if theirs[key].dtype.kind == "f":
            np.testing.assert_allclose(ours[key], theirs[key], 1e-3, 1e-3, err_msg=key, strict=True)
        else:
            np.testing.assert_array_equal(ours[key], theirs[key], key, strict=True)


def test_eight_streams_of_silero_vad_equal_their_states_passed_by_hand():
    if not (package := importlib.util.find_spec("silero_vad")):
        pytest.skip("needs silero_vad")
    model = Path(package.origin).with_name("data") / "silero_vad.onnx"
    engine, by_hand = unstall.Engine(model, state="auto"), unstall.Engine(model).context()
    context, rng = engine.context(), np.random.default_rng(0)
    states, held = [engine.state() for _ in range(8)], [np.zeros((2, 1, 128), np.float32)] * 8
    for stream in rng.integers(8, size=80):
        chunk = {"input": rng.normal(0, 0.02 * (stream + 1), (1, 576)).astype(np.float32), "sr": np.array(16000)}
        context.state = states[stream]
        expected = by_hand.run({**chunk, "state": held[stream]})
        held[stream] = expected["stateN"]
        np.testing.assert_array_equal(context.run(chunk)["output"], expected["output"], strict=True)
    np.testing.assert_array_equal([state["state"] for state in states], held)
    assert len({state.tobytes() for state in held}) == 8
