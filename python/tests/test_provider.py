"""The execution provider, in the real onnxruntime. It runs on the GPU if there is one."""

import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail, Fail, InvalidArgument
from support import (
    COUNT,
    DOUBLE,
    LOOKUP,
    MINILM,
    NONZERO,
    OVERFLOWING,
    ROOT,
    TINY,
    check_tiny,
    mixed,
    reference,
    skip_without_gpu,
)

from unstall import provider

needs_minilm = pytest.mark.skipif(not MINILM.exists(), reason="needs `workloads/real.py export minilm`")


def model(text: str) -> bytes:
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 4, "com.microsoft": 1]>'
    return onnx.parser.parse_model(header + text).SerializeToString()


@pytest.fixture(scope="module")
def offer() -> Iterator[Any]:
    ort.register_execution_provider_library("tested", provider.get_library_path())
    yield next(device for device in ort.get_ep_devices() if device.ep_name == provider.get_ep_name())
    ort.unregister_execution_provider_library("tested")


def session(offer: Any, source: Path | bytes, whole: bool = True, **settings: str) -> Any:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(whole)))
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices([offer], settings)
    return ort.InferenceSession(source, options, enable_fallback=False)


def division(loaded: Any) -> tuple[list[list[str]], list[str]]:
    """The operators of each of our parts, and those that onnxruntime runs."""
    parts = [(p.ep_name, sorted(n.op_type for n in p.get_nodes())) for p in loaded.get_provider_graph_assignment_info()]
    ours = sorted(kinds for name, kinds in parts if name == provider.get_ep_name())
    return ours, sorted(kind for name, kinds in parts if name != provider.get_ep_name() for kind in kinds)


def agree(loaded: Any, source: Path | bytes, feed: dict[str, Any]) -> None:
    for got, want in zip(loaded.run(None, feed), reference(source).run(None, feed), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
        else:
            np.testing.assert_array_equal(got, want)


def floats(*shape: int) -> Any:
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@needs_minilm
def test_minilm_is_one_part_at_any_size(offer: Any) -> None:
    loaded = session(offer, MINILM)
    ours, theirs = division(loaded)
    assert len(ours) == 1 and not theirs
    for batch, seq in ((1, 3), (3, 70)):
        ids = np.random.default_rng(seq).integers(1000, 30000, (batch, seq))
        mask = (np.arange(seq) <= np.arange(1, batch + 1)[:, None] * seq // batch).astype(np.int64)
        agree(loaded, MINILM, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})


def test_a_string_operator_in_the_middle_divides_the_model(offer: Any) -> None:
    source = model("""g (float[n, 3] x) => (float[n, 3] y, string[n] words) <int64[1] one = {1}> {
        t = Tanh(x)  best = ArgMax<axis=1, keepdims=0>(t)
        words = ai.onnx.ml.LabelEncoder<keys_int64s=[0, 1, 2], values_strings=["ant", "bee", "cat"]>(best)
        loud = StringConcat(words, words)
        legs = ai.onnx.ml.LabelEncoder<keys_strings=["antant", "beebee", "catcat"], values_floats=[6.0, 6.5, 4.0]>(loud)
        column = Unsqueeze(legs, one)  y = Mul(t, column) }""")
    loaded = session(offer, source, whole=False)
    assert division(loaded) == ([["ArgMax", "Tanh"], ["Mul", "Unsqueeze"]], ["LabelEncoder"] * 2 + ["StringConcat"])
    for rows in (5, 1, 300):
        agree(loaded, source, {"x": floats(rows, 3)})


def test_a_node_that_is_refused_for_an_attribute_stays_with_onnxruntime(offer: Any, capfd: Any) -> None:
    source = model("""g (int64[n] x) => (int64[n] y, int64[n] z) {
        a = Abs(x)  text = Cast<to=8>(a)  y = Cast<to=7>(text)  z = Neg(a) }""")
    loaded = session(offer, source, whole=False)
    assert division(loaded) == ([["Abs", "Neg"]], ["Cast", "Cast"])
    assert "2 of 4 nodes run on" in (log := capfd.readouterr().err) and "Cast node" in log
    agree(loaded, source, {"x": np.array([-3, 40])})


def test_a_model_of_which_nothing_is_supported_runs(offer: Any) -> None:
    source = model("g (string[n] x) => (string[n] y) { y = StringConcat(x, x) }")
    agree(session(offer, source, whole=False), source, {"x": np.array(["a", "bc"], object)})


def test_bodies_attributes_and_omitted_inputs_are_carried_over(offer: Any) -> None:
    source = model("""g (float[n, 1, 2] x, bool flag) => (float[n, 1, 2] y, float[n, 2, 1, 2] h, int32[n, 1, 2] k)
        <int64 three = {3}, bool yes = {1}, float top = {0.5}, float[2, 2, 2] w = {1, 2, 3, 4, -1, 0, 1, 0.5}> {
        c = Clip(x, "", top)
        y = If(flag) <
            then_branch = a () => (float[n, 1, 2] looped) {
                looped = Loop(three, yes, c) <body = b (int64 i, bool on, float[n, 1, 2] s) => (bool more, float[n, 1, 2] u)
                    <float two = {2}> { more = Identity(on)  v = Mul(s, two)  u = Add(v, x) }> },
            else_branch = d () => (float[n, 1, 2] leaky) { leaky = LeakyRelu<alpha=0.25>(c) }>
        h = RNN<hidden_size=2, direction="bidirectional", activations=["Relu", "Tanh"]>(c, w, w)
        shape = Shape(x)  k = ConstantOfShape<value=int32[1] {7}>(shape) }""")
    loaded = session(offer, source)
    for flag in (True, False):
        agree(loaded, source, {"x": floats(3, 1, 2), "flag": np.array(flag)})


def test_sizes_from_data_and_from_values(offer: Any) -> None:
    found, counted = session(offer, NONZERO), session(offer, COUNT)
    for n in (4, 0, 5000, 7):
        agree(found, NONZERO, {"x": floats(n).clip(0)})
        agree(counted, COUNT, {"n": np.array(n)})


def test_a_size_that_only_data_bounds_grows(offer: Any) -> None:
    source = model("""g (float[n] x) => (float[k] y) <float zero = {0}, float one = {1}> {
        total = ReduceSum<keepdims=0>(x)  y = Range(zero, total, one) }""")
    loaded = session(offer, source)
    for total in (3, 200_000, 10):
        agree(loaded, source, {"x": np.full(2, total / 2, np.float32)})


def test_a_rank_that_varies(offer: Any) -> None:
    source = model("g (float[n, m] x) => (float[] y) { y = Squeeze(x) }")
    loaded = session(offer, source)
    for shape in ((2, 3), (1, 3), (1, 1)):
        agree(loaded, source, {"x": floats(*shape)})


def test_an_initializer_may_be_fed(offer: Any) -> None:
    source = model("g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }")
    loaded = session(offer, source)
    for feed in ({}, {"w": floats(2)}, {}):
        agree(loaded, source, {"x": floats(2), **feed})


def test_axes_of_one_name_may_differ_as_in_onnxruntime(offer: Any) -> None:
    source = model("g (float[n] x, float[n] z) => (float[k] y) { y = Concat<axis=0>(x, z) }")
    loaded = session(offer, source)
    for sizes in ((3, 3), (2, 5), (4, 4)):
        agree(loaded, source, {"x": floats(sizes[0]), "z": floats(sizes[1])})


def test_a_failed_run_names_its_cause_and_harms_no_other(offer: Any) -> None:
    loaded = session(offer, LOOKUP, dim="n=1:2:4")
    with pytest.raises((EPFail, Fail), match="index"):
        loaded.run(None, {"at": np.array([1, 3])})
    with pytest.raises(InvalidArgument, match="above its bound 4"):
        loaded.run(None, {"at": np.zeros(5, np.int64)})
    agree(loaded, LOOKUP, {"at": np.array([2, -3])})


def test_kept_nodes_stay_in_fp32(offer: Any) -> None:
    feed = {"x": np.ones((3, 2), np.float32)}
    agree(session(offer, OVERFLOWING, precision="fp16", keep_fp32="large, y"), OVERFLOWING, feed)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precison": "fp16"}, 'no option "precison"'),
        ({"precision": "fp12"}, "no precision"),
        ({"keep_fp32": "y, z*"}, r'no node "z\*"'),
        ({"threads": "many"}, "whole number"),
        ({"dim": "n=1:2:4, rows=1:2:4"}, "rows"),
        ({"profile": "/missing.json"}, "missing.json"),
    ],
)
def test_a_wrong_option_is_an_error(offer: Any, settings: dict[str, str], message: str) -> None:
    with pytest.raises(Exception, match=message):
        session(offer, DOUBLE, **settings)


def test_threads_get_their_own_results(offer: Any, oracle: Any) -> None:
    loaded = session(offer, TINY, profile=str(TINY.with_name("profile.json")), cuda_graph="1", threads="1")

    def call(feed: dict[str, Any]) -> None:
        check_tiny(oracle, feed, dict(zip(("scores", "embedding"), loaded.run(None, feed), strict=True)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, mixed(40)))


def test_bound_tensors_stay_on_the_gpu(offer: Any) -> None:
    if offer.ep_metadata["device"] == "cpu":
        skip_without_gpu("the provider offers no GPU")
    loaded, x = session(offer, DOUBLE), floats(5, 3)
    first, second = (ort.OrtValue.ortvalue_from_shape_and_type(x.shape, x.dtype.type, "cuda") for _ in range(2))
    ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(x)], [first], offer.create_sync_stream())
    ort.copy_tensors([first], [second])
    binding = loaded.io_binding()
    binding.bind_ortvalue_input("x", second)
    binding.bind_ortvalue_output("y", first)
    binding.synchronize_inputs()
    loaded.run_with_iobinding(binding)
    assert binding.get_outputs()[0].data_ptr() == first.data_ptr()
    binding.bind_ortvalue_input("x", first)
    binding.bind_output("y", "cuda")
    loaded.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "cuda"
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], 4 * x)


def test_the_manual(tmp_path: Path) -> None:
    """In a process of its own, which must also end cleanly with the library still registered."""
    sample = (ROOT / "docs/provider.md").read_text().split("```python\n")[1].split("```")[0]
    (tmp_path / "model.onnx").symlink_to(TINY)
    checked = f"{sample}\nassert session.get_providers()[0] == provider.get_ep_name() and scores.shape == (1, 3, 4)"
    subprocess.run([sys.executable, "-c", checked], cwd=tmp_path, check=True)


@needs_minilm
@pytest.mark.skipif("UNSTALL_TEST_ONNXRUNTIME" not in os.environ, reason="needs onnxruntime's C++ headers and library")
def test_a_program_in_cpp(tmp_path: Path) -> None:
    prefix, program = Path(os.environ["UNSTALL_TEST_ONNXRUNTIME"]), tmp_path / "embed"
    headers = next(prefix.glob("include/**/onnxruntime_cxx_api.h")).parent
    linking = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lonnxruntime", "-o", program]
    source = ROOT / "crates/provider/examples/embed.cpp"
    subprocess.run(["c++", "-std=c++17", "-Wall", "-Werror", f"-I{headers}", source, *linking], check=True)
    device, numbers = subprocess.check_output([program, provider.get_library_path(), MINILM], text=True).split(": ")
    ids = np.array([[101, 7592, 2088, 102]])
    (want,) = reference(MINILM).run(None, {"input_ids": ids, "attention_mask": 1 + 0 * ids, "token_type_ids": 0 * ids})
    np.testing.assert_allclose(np.array(numbers.split(), float), want[0, 0, :8], atol=1e-4 if "cpu" in device else 2e-2)
