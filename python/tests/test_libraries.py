"""DLPack with the array libraries that are installed. PyTorch's tests are in test_torch.py."""

import gc
import os

import numpy as np
import pytest
from support import COUNT, DIMS, DOUBLE, DOUBLE_DIMS, NONZERO, model, need_gpu

import unstall

# JAX would otherwise take three quarters of the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Keeps its stream busy for about 100 ms, and only then writes.
LATE = """extern "C" __global__ void late(char* to, char value) {
    for (long long start = clock64(); clock64() - start < 200000000;) {}
    *to = value;
}"""


@pytest.fixture
def cupy():
    need_gpu()
    return pytest.importorskip("cupy")


def test_cupy_arrays_go_in_and_out_with_no_copy(cupy):
    context = unstall.Engine(DOUBLE, dims=DOUBLE_DIMS, device="cuda").context()
    x = cupy.arange(12, dtype=cupy.float32).reshape(4, 3)
    for value in (x, x[1:], x[:0]):
        result = context.run({"x": value})["y"]
        first, second = cupy.from_dlpack(result), cupy.from_dlpack(result)
        del result
        gc.collect()
        assert first.data.ptr == second.data.ptr and first.tolist() == (2 * value).tolist()
    y = cupy.empty_like(x)
    assert context.run({"x": x}, out={"y": y})["y"] is y and y.tolist() == (2 * x).tolist()
    for value, message in [(x.T, "not contiguous"), (x.astype(cupy.float64), "holds float64")]:
        with pytest.raises(unstall.InputError, match=message):
            context.run({"x": value})
    found = unstall.Engine(NONZERO, dims=DIMS, device="cuda").context().run({"x": x[0]})["at"]
    assert cupy.from_dlpack(found).tolist() == [[1, 2]]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "float16", "float64"])
def test_cupy_types(cupy, dtype):
    name = "double" if dtype == "float64" else dtype
    engine = unstall.Engine(model(f"g ({name}[3] x) => ({name}[3] y) {{ y = Identity(x) }}"), device="cuda")
    x = np.array([1, 0, 7]).astype(dtype)
    y = cupy.from_dlpack(engine.context().run({"x": cupy.asarray(x)})["y"])
    np.testing.assert_array_equal(y.get(), x, strict=True)


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_call_follows_the_producers_queued_work(cupy, own_stream):
    late = cupy.RawKernel(LATE, "late")
    negate = model("g (int64[n] x) => (int64[n] y) { y = Neg(x) }")
    for source, name, shape, expected in [(negate, "x", (1,), [-3]), (COUNT, "n", (), [0, 1, 2])]:
        context = unstall.Engine(source, dims=DIMS, device="cuda").context()
        with cupy.cuda.Stream(non_blocking=True) if own_stream else cupy.cuda.Stream.null:
            x = cupy.zeros(shape, cupy.int64)
            late((1,), (1,), (x, np.int8(3)))
            assert context.run({name: x})["y"].numpy().tolist() == expected


def test_jax(device):
    jax = pytest.importorskip("jax")
    place = jax.devices(device)[0]
    context = unstall.Engine(DOUBLE, dims=DOUBLE_DIMS, device=device).context()
    x = jax.device_put(np.arange(12, dtype=np.float32).reshape(4, 3), place) + 1
    y = jax.numpy.from_dlpack(context.run({"x": x})["y"])
    assert y.devices() == {place} and y.tolist() == (2 * x).tolist()
