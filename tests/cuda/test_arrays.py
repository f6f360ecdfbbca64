"""Arrays that stay on the GPU, other libraries' arrays, and what happens when something is missing."""

import ctypes
import gc
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from oracle import assert_same, normal
from processes import finish, start

import fusetrace as ft
from fusetrace import nn, optim
from fusetrace.runtime.cuda import driver

cuda = ft.jit(device="cuda")


class Strided:
    """Another library's view of a device array, through `__cuda_array_interface__` alone."""

    def __init__(self, base, view, read_only=False):
        self.base, host = base, np.asarray(base)
        part = view(host)
        address = base.__cuda_array_interface__["data"][0] + part.ctypes.data - host.ctypes.data
        self.__cuda_array_interface__ = part.__array_interface__ | {"data": (address, read_only)}


class Packed:
    """Another library's array, through DLPack alone."""

    def __init__(self, base):
        self.base = base

    def __dlpack__(self, **options):
        return self.base.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.base.__dlpack_device__()


def test_results_are_where_the_arguments_are(gpu):
    f, x = cuda(lambda x, s: {"scaled": x * s, "total": x.sum(), "same": x}), normal(3, 4)
    want = {"scaled": x * 2.0, "total": x.sum(), "same": x}
    for _ in range(2):
        assert_same(f(x, 2.0), want, 1e-12)
        stayed = f(ft.device_put(x), 2.0)
        assert {type(value) for value in stayed.values()} == {ft.DeviceArray}
        assert_same(np.asarray(stayed["scaled"].block_until_ready()), want["scaled"])
        assert float(stayed["total"]) == stayed["total"].item() == pytest.approx(x.sum())


def test_device_arrays_are_never_copied(simulated):
    weights = ft.device_put(normal(8, 8))
    f, x = cuda(lambda x: np.tanh(x @ weights)), ft.device_put(normal(5, 8))
    simulated.calls.clear()
    for _ in range(3):
        x = f(x)
    assert f.cache_info().traces == 1
    assert [name for name in simulated.calls if "cpy" in name or "Synchronize" in name] == []


def test_memory_is_given_back(simulated):
    f = cuda(lambda x, i: (x[i] + np.arange(300.0)).cumsum())
    f(ft.device_put(normal(5)), np.int64(1)), f(normal(5), np.int64(1))
    with pytest.raises(IndexError):
        f(normal(5), np.int64(7))
    del f
    gc.collect()
    assert simulated.allocations == simulated.modules == {}


def test_the_pool_keeps_no_more_than_its_share(simulated, monkeypatch):
    monkeypatch.setattr(driver, "_KEPT_BYTES", 10_000)
    f, x = cuda(lambda x, i: x * x[i]), normal(5000)
    f(x, np.int64(1))
    assert simulated.reserved == 10_000
    with pytest.raises(IndexError) as failure:  # which keeps the frames of the call
        f(x, np.int64(5000))
    assert failure.traceback and simulated.reserved == 10_000
    total = cuda(lambda x, scale: x.sum() * scale)(x, ft.device_put(np.ones(())))
    assert simulated.reserved == 10_000
    ft.device_put(x)
    assert float(total) == pytest.approx(x.sum()) and simulated.reserved == 10_000


def test_a_gpu_without_memory_pools(simulated):
    simulated.has_pools, simulated.capacity = False, 10**5
    f, x = cuda(lambda x: x - x.sum(0)), normal(30, 40)
    assert_same(f(x), x - x.sum(0), 1e-12)
    assert_same(np.asarray(f(ft.device_put(x))), x - x.sum(0), 1e-12)
    with pytest.raises(MemoryError, match="bytes on the GPU"):
        ft.device_put(np.ones(10**5))
    del f
    gc.collect()
    assert simulated.allocations == {}


@pytest.mark.parametrize("value", [np.True_, np.int8(-3), np.float16(-0.1), np.float32(0.1), -0.1, 0.1 - 0.7j])
def test_a_scalar_arrives_whole(gpu, value):
    x = np.ones(3, np.asarray(value).dtype)
    assert_same(np.asarray(cuda(lambda x, s: x * s)(ft.device_put(x), value)), x * value)


def test_a_scalar_does_not_make_a_call_wait(simulated):
    f, x = cuda(lambda x, s: x * s), ft.device_put(np.ones(3))
    simulated.calls.clear()
    f(x, 2.0)
    assert not {"cuStreamSynchronize", "cuMemcpyHtoD"} & set(simulated.calls)


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
def test_an_empty_array_has_a_null_pointer(gpu, shape):
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    for x in (ft.device_put(np.ones(shape)), cuda(np.negative)(ft.device_put(np.ones(shape)))):
        assert x.__cuda_array_interface__["data"] == (0, False)
        tensor = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule := x.__dlpack__(), b"dltensor")
        assert capsule and ctypes.c_void_p.from_address(tensor).value is None
        for other in (x, Packed(x), Strided(x, lambda x: x)):
            assert_same(np.asarray(cuda(lambda x: x.sum(-1) + 1)(other)), np.ones(shape[:-1]))


def test_writes_reach_the_caller(gpu):
    @cuda
    def step(state, x):
        state["w"] -= x
        state["n"] = state["n"] + 1
        x[::2] = 0

    state, x = ft.device_put({"w": np.ones(4), "n": np.zeros(())}), np.arange(8.0).astype(">f8")
    step(state, x[::2]), step(state, x[::2])
    assert np.asarray(state["w"]).tolist() == [1, -3, -3, -11]
    assert (state["n"].item(), x.tolist()) == (2, [0, 1, 2, 3, 0, 5, 6, 7])


def test_an_array_passed_twice_and_arrays_that_overlap(gpu):
    @cuda
    def f(a, b):
        a += 1
        return b * 2

    x, y = ft.device_put([np.ones(4), np.ones(4)])
    assert [np.asarray(f(x, other))[0] for other in (y, x, y)] == [2, 6, 2]
    with pytest.raises(ValueError, match="shares part of its memory"):
        f(Strided(x, lambda x: x[1:]), Strided(x, lambda x: x[:-1]))


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.complex128])
@pytest.mark.parametrize("view", [np.transpose, lambda x: x[::-2, 1:], lambda x: x[2], lambda x: x[:0]])
def test_other_libraries_strides(gpu, view, dtype):
    def f(x):
        x += 1
        return x * 3

    host = np.arange(30).reshape(5, 6).astype(dtype)
    base = ft.device_put(host)
    assert_same(np.asarray(cuda(f)(Strided(base, view))), f(view(host)))
    assert_same(np.asarray(base), host)
    with pytest.raises(ValueError, match="read-only"):
        cuda(f)(Strided(base, view, read_only=True))


def test_dlpack_shares_memory_and_keeps_it_alive(gpu):
    base = ft.device_put(np.ones(3))
    cuda(lambda x: x.fill(4))(Packed(base))
    assert np.asarray(base).tolist() == [4, 4, 4]
    assert np.asarray(cuda(np.negative)(Packed(ft.device_put(np.ones(2))))).tolist() == [-1, -1]
    with pytest.raises((BufferError, RuntimeError)):
        np.from_dlpack(base)


def test_the_host_sees_copies(gpu):
    x = ft.device_put(np.arange(3.0))
    total = ft.jit(lambda: x.sum())
    assert (total(), repr(pickle.loads(pickle.dumps(x)))) == (3, "DeviceArray([0., 1., 2.], float64)")
    cuda(lambda x: x.fill(2))(x)
    assert (total(), len(x), x.size, x.ndim, x.nbytes) == (6, 3, 3, 1, 24)
    assert_same(ft.grad(lambda x: (x * x).sum())(x), np.full(3, 4.0))
    for misuse in (lambda: x + 1, lambda: np.ones(3) * x, lambda: x == 2, lambda: x[0], lambda: np.sum(x)):
        with pytest.raises(TypeError, match=r"ft\.jit"):
            misuse()
    with pytest.raises(ValueError, match="read-only"):
        ft.jit(lambda x: x.fill(0))(x)


def test_tracing_never_reads_a_device_array(gpu):
    flag = ft.device_put(np.ones(()))
    with pytest.raises(ft.TracingError, match="`flag`"):
        cuda(lambda x: x * bytes(flag)[0])(np.ones(2))
    assert np.asarray(cuda(lambda x: x if flag else -x)(np.ones(2))).tolist() == [1, 1]


@pytest.mark.parametrize("put", [lambda model: model, ft.device_put], ids=["copied", "resident"])
def test_a_model_trains_saves_and_resumes(gpu, put, tmp_path):
    def losses(device, put):
        ft.random.seed(0)
        layer, x = nn.Linear(6, 6), normal(20, 6, dtype=np.float32)
        model, optimizer = put(nn.Sequential(layer, nn.BatchNorm1d(6), nn.Dropout(0.2), layer)), optim.Adam(lr=0.01)
        step = ft.jit(model.train_step(optimizer, lambda m, x: (m(x) ** 2).mean(), compile=False), device=device)
        seen = [float(step(x)) for _ in range(2)]
        path = model.save_checkpoint(tmp_path / "half.safetensors", optimizer)
        seen += [float(step(x)) for _ in range(2)]
        model.load_checkpoint(path, optimizer)
        assert [float(step(x)) for _ in range(2)] == seen[2:]
        assert {type(x) for x in ft.tree.leaves(optimizer.state) if x.ndim} == {type(put(x))}
        return np.array([*seen, model.parameter_count()])

    assert_same(losses("cuda", put), losses("cpu", lambda model: model), 1e-4)


def test_many_threads(gpu):
    f = cuda(lambda x: (x - x.sum(0)).sum(1))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: f(np.full((70, 50), float(n)))[0], range(12)))
    assert results == [-69 * 50 * n for n in range(12)]


def test_running_out_of_memory(gpu):
    with pytest.raises(MemoryError, match=r"8,000,000,000,000 bytes on the GPU"):
        cuda(lambda x: np.broadcast_to(x, (10**6, 10**6)) + 1)(np.ones(1))
    assert cuda(np.sum)(np.ones(3)) == 3


@pytest.mark.parametrize(
    ("function", "name"), [(np.sort, "sorting"), (np.linalg.inv, "linalg.inv"), (np.fft.fft, "fft")]
)
def test_what_the_gpu_lacks_is_named(function, name):
    with pytest.raises(ft.TracingError, match=rf'(?s)device="cuda" has no version of .*{name}.*function\(x\)'):
        cuda(lambda x: function(x))(np.eye(99))


def test_no_driver_and_no_extra(monkeypatch):
    def without_a_library(flags):
        raise RuntimeError("libcuda.so.1 is not there")

    with pytest.raises(ft.Error, match=r"needs an NVIDIA GPU and its driver.*libcuda"):
        driver.Gpu(SimpleNamespace(cuInit=without_a_library))
    driver.gpu.cache_clear()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    for use in (cuda(np.sin), ft.device_put):
        with pytest.raises(ft.Error, match="`cuda` extra"):
            use(np.ones(3))


def test_the_cpu_needs_no_cuda_module():
    # cuda-bindings 12.9 puts the bare namespace `cuda` there whenever Python starts.
    script = "import sys; ft.jit(np.sin)(np.ones(3)); print(any(name.startswith('cuda.') for name in sys.modules))"
    assert finish(start(script)).strip() == "False"


@pytest.mark.gpu
def test_pytorch_and_cupy(real):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    f = cuda(lambda x: np.multiply(x, 2, out=x) + 1)
    for x in (torch.ones(3, 4, device="cuda").T, cupy.ones((3, 4))[:, ::2]):
        y = f(x)
        assert (x.sum().item(), torch.from_dlpack(y).sum().item()) == (2 * y.size, 3 * y.size)
        assert cupy.asarray(y).data.ptr == torch.from_dlpack(y).data_ptr()


def test_nothing_falls_back_to_the_cpu(gpu, tmp_path):
    f, x = cuda(lambda x: (x * x).sum()), np.ones(3)
    for around in (ft.grad(f), ft.vmap(f), ft.jit(lambda x: f(x) + 1)):
        with pytest.raises(ft.TracingError, match="outermost"):
            around(x)
    assert_same(cuda(ft.grad(f))(x), 2 * x)
    ft.export_function(tmp_path / "f.ftfn", f, x)
    assert cuda(ft.import_function(tmp_path / "f.ftfn").call)(x) == 3


def test_a_scalar_result_is_a_number_and_a_shape_is_fixed(gpu):
    total = cuda(np.sum)(ft.device_put(np.arange(3)))
    assert (f"{total:.1f}", "abcd"[total]) == ("3.0", "d")
    with pytest.raises(AttributeError):
        total.shape = (400_000,)
    with pytest.raises(AttributeError, match=r"np\.asarray"):
        total.sum()
    with pytest.raises(TypeError, match='device="cuda"'):
        ft.jit(np.sum)(Strided(ft.device_put(np.ones(3)), np.flip))


def test_a_trace_holds_no_memory_that_is_needed(simulated):
    simulated.capacity, f, x = 17_000, cuda(np.negative), ft.device_put(np.ones(1000))
    for _ in range(3):
        x = f(x)
    assert np.asarray(x)[0] == -1
