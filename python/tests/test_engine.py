import gc
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from support import (
    COUNT,
    DIMS,
    DOUBLE,
    DOUBLE_DIMS,
    LOOKUP,
    NONZERO,
    OVERFLOWING,
    TINY,
    TINY_DIMS,
    check_tiny,
    model,
    need_gpu,
    run_samples,
    tokens,
)

import unstall


class Foreign:
    """A tensor that offers DLPack and nothing else."""

    def __init__(self, inner: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


def test_threads_share_an_engine_or_a_context(device: str, oracle: Any) -> None:
    engine = unstall.Engine(TINY, profile=TINY.with_name("profile.json"), device=device)
    shared = engine.context()

    def work(seed: int) -> None:
        rng, context = np.random.default_rng(seed), shared if seed % 2 else engine.context()
        for _ in range(3):
            inputs = tokens(rng, int(rng.integers(1, 4)), int(rng.integers(1, 20)))
            check_tiny(oracle, inputs, context.run(inputs))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert engine.inputs[0] == unstall.Port("ids", "int64", ("batch", "seq"), (1, 1), (4, 64), (16, 256), False, False)


class Unversioned(Foreign):
    """The same, from before DLPack had versions."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self.__dlpack__ = lambda stream=None: inner.__dlpack__(stream=stream)


def test_any_layout_and_container(device: str) -> None:
    context = unstall.Engine(DOUBLE, dims=DOUBLE_DIMS, device=device).context()
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(4, 3)
    for array in (x, x.T, x[::-1], x[1:], x[:0], np.broadcast_to(x[0], (5, 3)), unaligned):
        np.testing.assert_array_equal(context.run({"x": array})["y"], 2 * array, strict=True)
    for array in (x, x.T, x[1:, ::2], x[2:], x[:1].T):
        frozen = array.view()
        frozen.flags.writeable = False
        for value in (Foreign(array), Unversioned(array), Foreign(frozen)):
            np.testing.assert_array_equal(context.run({"x": value})["y"], 2 * array, strict=True)
    assert context.run({"x": [[1, 2.5]]})["y"].tolist() == [[2, 5]]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint64", "float16", "bfloat16", "float64"])
def test_types(dtype: str) -> None:
    import ml_dtypes

    name = "double" if dtype == "float64" else dtype
    engine = unstall.Engine(model(f"g ({name}[3] x) => ({name}[3] y) {{ y = Identity(x) }}"), device="cpu")
    x = np.array([1, 0, 7]).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    for value in [x] if dtype == "bfloat16" else [x, Foreign(x)]:
        np.testing.assert_array_equal(engine.context().run({"x": value})["y"], x, strict=True)


def test_sizes_from_values_and_from_data(device: str) -> None:
    count = unstall.Engine(COUNT, dims=DIMS, device=device).context()
    for n in (0, 5, np.int32(3), np.array(64)):
        assert count.run({"n": n})["y"].tolist() == list(range(n))
    x = {"x": [0, 2, 0, 4]}
    assert unstall.Engine(NONZERO, dims=DIMS, device=device).context().run(x)["at"].tolist() == [[1, 3]]
    fixed = unstall.Engine(NONZERO, dims=DIMS, device=device, fixed_outputs={"at": (3, -1)}).context().run(x)
    assert fixed["at"].tolist() == [[1, 3, -1]] and fixed["at.count"].item() == 2


def test_outputs_in_place() -> None:
    context = unstall.Engine(DOUBLE, dims=DOUBLE_DIMS, device="cpu").context()
    x, y = np.ones((2, 2), np.float32), np.zeros((2, 2), np.float32)
    assert context.run({"x": x}, out={"y": y})["y"] is y and (y == 2).all()
    cases = [(y[:1], "has the shape"), (y.T, "contiguous"), (x, "overlaps"), (y.view("i"), "int32")]
    for target, message in [*cases, (Foreign(np.frombuffer(bytes(16), np.float32).reshape(2, 2)), "read-only")]:
        with pytest.raises(unstall.InputError, match=message):
            context.run({"x": x}, out={"y": target})


def test_gpu_tensors_stay_there() -> None:
    need_gpu()
    text = "g (float[n] x, float[n] z) => (float[n] y, int64[1, k] at) { y = Add(x, z) at = NonZero(x) }"
    context = unstall.Engine(model(text), dims=DIMS, device="cuda").context()
    x = np.array([0, 1, 2], np.float32)
    memory = unstall._native.Memory("cuda", "float32", 3)
    memory.copy(x.ctypes.data, 3, False)
    on_gpu = unstall.Tensor(memory, "float32", (3,), "cuda:0")
    first = context.run({"x": on_gpu, "z": x})
    assert first["at"].numpy().tolist() == [[1, 2]]
    assert np.from_dlpack(first["y"], device="cpu").tolist() == [0, 2, 4]
    assert "versioned" in repr(on_gpu.__dlpack__(max_version=(1, 0))) and "versioned" not in repr(on_gpu.__dlpack__())
    y = Foreign(first.pop("y"))
    gc.collect()
    context.run({"x": y, "z": y}, out={"y": on_gpu})
    assert on_gpu.numpy().tolist() == [0, 4, 8]
    with pytest.raises(unstall.InputError, match="is on cuda:0, but the model is on cpu"):
        unstall.Engine(NONZERO, dims=DIMS, device="cpu").context().run({"x": y})


def test_a_shape_input_on_the_gpu_is_read_back() -> None:
    need_gpu()
    n, memory = np.array(3), unstall._native.Memory("cuda", "int64", 1)
    memory.copy(n.ctypes.data, 1, False)
    context = unstall.Engine(COUNT, dims=DIMS, device="cuda").context()
    assert context.run({"n": unstall.Tensor(memory, "int64", (), "cuda:0")})["y"].numpy().tolist() == [0, 1, 2]


def test_bad_calls_leave_the_context_usable(device: str) -> None:
    context = unstall.Engine(LOOKUP, dims=DIMS, device=device).context()
    cases: list[tuple[dict[str, Any], str]] = [
        ({}, "no tensor is given for input 'at'"),
        ({"att": [0]}, "did you mean 'at'"),
        ({"at": np.zeros(1, np.int32)}, "holds int32, but the model has int64"),
        ({"at": np.zeros(1, ">i8")}, "holds >i8"),
        ({"at": [0.5]}, "0.5 is no int64"),
        ({"at": [2**63]}, "is no int64"),
        ({"at": ["a"]}, "expected a tensor"),
        ({"at": None}, "expected a tensor"),
        ({"at": [[0], [0, 1]]}, "equally long"),
        ({"at": [[0]]}, "rank"),
        ({"at": [0] * 65}, "65"),
    ]
    for inputs, message in cases:
        with pytest.raises(unstall.InputError, match=message):
            context.run(inputs)
    with pytest.raises(unstall.FailedError, match="7") as failure:
        context.run({"at": [7]})
    assert str(pickle.loads(pickle.dumps(failure.value))) == str(failure.value)
    assert context.run({"at": [2, 0]})["y"].tolist() == [30, 10]


def test_bad_loads(tmp_path: Path) -> None:
    cases: list[tuple[Any, Any, type[Exception], str]] = [
        (tmp_path / "absent.onnx", {}, unstall.FileError, "absent.onnx"),
        (b"not a model", {}, unstall.FileError, "ONNX"),
        (model("g (float[1] x) => (float[1] y) { y = Magic(x) }"), {}, unstall.UnsupportedError, "Magic"),
        (LOOKUP, {"dims": {"n": (3, 2, 1)}}, unstall.ProfileError, "3:2:1"),
        (LOOKUP, {"dims": {"n": (-1, 2, 3)}}, unstall.ProfileError, "min, opt, max"),
        (LOOKUP, {"dims": {"n": (3,)}}, unstall.ProfileError, "min, opt, max"),
        (LOOKUP, {"largest": {"at": (3,)}}, unstall.ProfileError, "a dict belongs"),
        (LOOKUP, {"dims": DIMS, "precision": "fp4"}, unstall.ProfileError, "fp4"),
        (LOOKUP, {"dims": DIMS, "keep_fp32": ["y", "z*"]}, unstall.ProfileError, r'no node "z\*"'),
        (LOOKUP, {"dims": DIMS, "device": "cuda:99"}, unstall.UnavailableError, "."),
        (LOOKUP, {"dim": DIMS}, TypeError, "no option"),
    ]
    for source, options, error, message in cases:
        with pytest.raises(error, match=message):
            unstall.Engine(source, **options)


def test_kept_nodes_stay_in_fp32() -> None:
    need_gpu()
    for kept, finite in (([], False), (["l*", "y"], True)):
        context = unstall.Engine(OVERFLOWING, precision="fp16", keep_fp32=kept).context()
        assert np.isfinite(context.run({"x": np.ones((3, 2), np.float32)})["y"]).all() == finite


def test_with_no_ranges_a_context_grows_and_its_sizes_can_be_saved(device, tmp_path, oracle):
    (path := tmp_path / "tiny.onnx").symlink_to(TINY)
    engine, rng = unstall.Engine(path, device=device), np.random.default_rng(0)
    context = engine.context()
    assert engine.inputs[0].is_open
    for shape in [(1, 3), (2, 700), (4000, 5), (2, 600)]:
        check_tiny(oracle, inputs := tokens(rng, *shape), context.run(inputs))
    assert 0 < context.growths <= 3 and context.memory().arena > 0 and engine.memory().weights > 0
    engine.save_profile(tmp_path / "tiny.profile.json")
    assert unstall.Engine(path, device=device, profile_beside=False).inputs[0].is_open
    bounded = unstall.Engine(path, device=device).context()
    bounded.run(tokens(rng, 2, 700))
    assert bounded.growths == 0
    with pytest.raises(unstall.InputError, match=r'dims={"seq": \(\d+, \d+, 9000\)}'):
        bounded.run(tokens(rng, 1, 9000))


def test_ranges_in_their_shorter_forms():
    def bounds(source, **options):
        return [(port.min_shape, port.max_shape) for port in unstall.Engine(source, device="cpu", **options).inputs]

    assert bounds(DOUBLE, dims={"n": (np.int64(1), 9), "m": 3}) == [((1, 3), (9, 3))]
    assert bounds(DOUBLE, dims={"n": (1, 9), "m": "n + 2"}) == [((1, 3), (9, 11))]
    assert bounds(DOUBLE, shapes={"x": [(1, 2), (3, 4)]}) == [((1, 2), (3, 4))]
    assert bounds(TINY, profile=TINY.with_name("profile.json"), shapes={"ids": [(1, 1), (2, 3)]})[0] == ((1, 1), (2, 3))
    assert bounds(DOUBLE, largest=[{"x": (90, 2)}, {"x": (2, 70)}]) == [((1, 1), (90, 70))]


def test_a_size_that_only_data_bounds_grows_too(device):
    text = "{ t = Cast<to = 7>(x) n = ReduceSum<keepdims = 0>(t) y = Range(zero, n, one) z = Neg(x) }"
    source = model(f"g (float[2] x) => (int64[k] y, float[2] z) <int64 zero = {{0}}, int64 one = {{1}}> {text}")
    for in_place in (False, True):
        context = unstall.Engine(source, device=device).context()
        z = unstall.OrtValue.ortvalue_from_shape_and_type([2], np.float32, device)._data
        for half in (2, 300_000, 5):
            y = context.run({"x": [half, half]}, out={"z": z} if in_place else None)["y"]
            np.testing.assert_array_equal(np.from_dlpack(y, device="cpu"), np.arange(2 * half))


def test_a_size_beyond_memory_is_named():
    context = unstall.Engine(COUNT, device="cpu").context()
    with pytest.raises(unstall.OutOfMemoryError, match='input "n".*bytes'):
        context.run({"n": 10**13})
    assert context.run({"n": 2})["y"].tolist() == [0, 1]


def test_other_threads_run_during_a_load_and_a_call() -> None:
    turns, stop = [0], threading.Event()

    def count() -> None:
        while not stop.wait(0.0002):
            turns[0] += 1

    inputs, interval = tokens(np.random.default_rng(0), 16, 256), sys.getswitchinterval()
    # The other thread now gets a turn only when the GIL is given up.
    sys.setswitchinterval(1000)
    (thread := threading.Thread(target=count)).start()
    try:
        for _ in range(20):
            before = turns[0]
            engine = unstall.Engine(TINY, dims=TINY_DIMS, device="cpu", threads=1)
            loading, context = turns[0] - before, engine.context()
            before = turns[0]
            context.run(inputs)
            if loading > 2 and turns[0] - before > 2:
                return
        pytest.fail("the GIL was held")
    finally:
        stop.set()
        sys.setswitchinterval(interval)
        thread.join()


def test_the_manual(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    run_samples("python.md", "Engines and contexts", tmp_path, monkeypatch)
