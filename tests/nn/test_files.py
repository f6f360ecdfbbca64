"""Weights and checkpoints: round trips, other writers' files, damage, and resuming exactly."""

import copy
import hashlib
import json
import pickle
import re
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import processes
import pytest
import safetensors.numpy
from oracle import assert_same, normal

import fusetrace as ft
from fusetrace import nn, optim
from fusetrace.nn import _files

each_format = pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
FIXTURES = Path(__file__).parents[1] / "fixtures"
X = normal(6, 3, dtype="f4")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def holding(**arrays):
    model = nn.Module()
    vars(model).update(arrays)
    return model


class Noisy(nn.Module):
    def __init__(self, seed=0):
        self.w, self.b = normal(3, 3, dtype="f4", seed=seed), normal(3, dtype="f4", seed=seed)
        self.tied, self.calls, self._rng = [self.w], nn.buffer((), dtype=np.int64), ft.random.default_rng(seed)

    def __call__(self, x):
        self.calls += 1
        x = np.tanh(x @ self.w + self.b + self._rng.standard_normal(3, np.float32))
        return (x * (ft.random.random(x.shape) < 0.5) if self.training else x) @ self.tied[0]


def step(model, optimizer):
    optimizer.update(model, ft.grad(lambda model: (model(X) ** 2).sum())(model))


def adam():
    return optim.Adam(optim.cosine_decay(0.1, 8))


def groups():
    return optim.MultiOptimizer(("b", optim.Adagrad(0.1, initial_accumulator_value=0.5)), (None, adam()))


def everything(model, optimizer):
    return copy.deepcopy((model, optimizer.state, optimizer.step, optimizer.lr, ft.random._default))


def write_safetensors(path, header, data):
    text = json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


@each_format
def test_any_layout_and_name_comes_back(suffix):
    x = normal(3, 4, dtype="f4")
    arrays = {"fortran": x.T, "reversed": x[::-1, ::-2], "broadcast": np.broadcast_to(x[0], (2, 4))}
    arrays |= {
        "scalar": np.array(7),
        "empty": x[:0],
        "swapped": x.astype(">f8"),
        "mask": x > 0,
        "größe": x.astype("f2"),
    }
    arrays |= {"file": x + 1, "allow_pickle": x + 2, "brain": x.astype(ml_dtypes.bfloat16).T}
    for save in (nn.Module.save_weights, nn.Module.save_checkpoint):
        path = save(holding(**arrays), f"new/folder/model{suffix}")
        blank = holding(**{name: np.zeros_like(array) for name, array in arrays.items()})
        assert_same(blank.load_weights(path).parameters(), arrays)
        assert list(Path("new/folder").iterdir()) == [path]


def test_their_own_libraries_read_our_files():
    model = Noisy()
    want = {"w": model.w, "b": model.b, "calls": model.calls}
    assert_same({name: safetensors.numpy.load_file(model.save_weights("m"))[name] for name in want}, want)
    with np.load(model.save_weights("m.npz")) as file:
        assert_same(dict(file), want)


def test_safetensors_from_other_writers():
    header = {
        "__metadata__": None,
        "flag": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]},
        "brain": {"dtype": "BF16", "shape": [2], "data_offsets": [1, 5]},
        "half": {"dtype": "F16", "shape": [1], "data_offsets": [5, 7]},
        "single": {"dtype": "F32", "shape": [1], "data_offsets": [7, 11]},
    }
    write_safetensors("blob", header, b"\x09" + np.array([0x3FC0, 0xC040, 0x3800, 0, 0x4000], "<u2").tobytes())
    model = holding(flag=np.array(0), brain=np.zeros(2, "f2"), half=np.zeros(1, "f4"), single=np.zeros(1))
    assert [x.tolist() for x in model.load_weights("blob").parameters().values()] == [9, [1.5, -3.0], [0.5], [2.0]]


def test_paths_and_formats():
    model = Noisy()
    assert model.save_weights("a-0.5") == Path("a-0.5.safetensors")
    assert model.save_checkpoint("b", format="npz") == Path("b.npz")
    assert_same(Noisy(1).load_weights("a-0.5").w, model.w)
    assert model.load_checkpoint("b") == {"metadata": {}}
    model.save_checkpoint("b", metadata={"which": 2})
    assert model.load_checkpoint("b", format="safetensors") == {"metadata": {"which": 2}}
    Path("bare").write_bytes(Path("b.npz").read_bytes())
    for call, error, message in [
        (lambda: model.load_weights("b"), ValueError, "both b.safetensors and b.npz"),
        (lambda: model.load_weights("c"), FileNotFoundError, "looked for c, c.safetensors, c.npz"),
        (lambda: model.load_weights("."), IsADirectoryError, "directory"),
        (lambda: model.load_checkpoint("a-0.5"), ValueError, "not a fusetrace checkpoint.*load_weights"),
        (lambda: model.load_checkpoint("bare", format="safetensors"), ValueError, "it is npz, not safetensors"),
        (lambda: model.save_checkpoint("c.npz", format="safetensors"), ValueError, "does not go with the suffix"),
        (lambda: model.save_checkpoint("c", format="pickle"), ValueError, "'safetensors' or 'npz'"),
        (lambda: model.save_checkpoint("c", {"epoch": 1}), TypeError, "`optimizer` must be"),
        (lambda: model.save_checkpoint("c", metadata={"a": {1}}), TypeError, "must be JSON, but it holds a set"),
        (lambda: holding(a=np.array([None])).save_weights("c.npz"), TypeError, "'a', which has the dtype object"),
        (lambda: holding(a={0: X, "0": -X}).save_weights("c"), ValueError, "two parameters have the path 'a.0'"),
        (ft.jit(lambda: model.save_weights("c")), ft.TracingError, "outside"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not list(Path().glob("c*"))


def test_every_mismatch_is_listed_and_nothing_changes():
    np.savez("m.npz", w=np.ones(2), bias_=np.ones(1), shape=np.ones(3), count=0.5, half=1e6, small=300, fixed=1.0)
    model = holding(w=np.zeros(2), b=np.zeros(1), bias=np.zeros(1), shape=np.zeros(2), count=np.array(0))
    vars(model).update(half=np.zeros((), "f2"), small=np.zeros((), "i1"), fixed=np.broadcast_to(0.0, ()))
    before = copy.deepcopy(model)
    with pytest.raises(ft.Error) as caught:
        model.load_weights("m")
    assert str(caught.value).splitlines()[:9] == [
        "cannot load m.npz into Module, so nothing was changed:",
        "- the file has no parameter 'b'",
        "- the file has no parameter 'bias'",
        "- the file has an unexpected parameter 'bias_' (is it 'bias'?)",
        "- 'shape' has the shape (2,), but (3,) in the file",
        "- 'count' is int64, but float64 in the file",
        "- 'half' is float16, which is too small for its values in the file",
        "- 'small' is int8, which is too small for its values in the file",
        "- 'fixed' is read-only",
    ]
    with pytest.raises(ValueError, match="has the shape"):
        model.load_weights("m", strict=False)
    assert_same(model, before)
    assert list(holding(w=np.zeros(2), b=np.zeros(1)).load_weights("m", strict=False).w) == [1, 1]
    with pytest.warns(UserWarning, match="no weight is loaded: the file has names like 'w', and the model like 'v'"):
        holding(v=np.zeros(2)).load_weights("m", strict=False)


def test_a_tied_parameter_loads_under_any_of_its_names():
    for names in (["w"], ["tied.0"], ["w", "tied.0"]):
        np.savez("m.npz", b=np.zeros(3), calls=0, **dict.fromkeys(names, np.full((3, 3), np.nan)))
        model = Noisy().load_weights("m")
        assert model.tied[0] is model.w and np.isnan(model.w).all()
    np.savez("m.npz", w=np.ones((3, 3)), **{"tied.0": np.eye(3)})
    with pytest.raises(ValueError, match=r"'w' and 'tied\.0' are tied, but differ"):
        model.load_weights("m", strict=False)


@each_format
@pytest.mark.parametrize("make", [adam, groups])
def test_a_new_process_resumes_exactly(suffix, make):
    model, optimizer, compiled = Noisy(), make(), ft.jit(step)
    for n in range(6):
        if n == 3:
            model.save_checkpoint(f"half{suffix}", optimizer)
        compiled(model, optimizer)
    here = Path(__file__).parent
    processes.run(f"""
        import sys
        sys.path[:0] = {str(here)!r}, {str(here.parent / "helpers")!r}
        from test_files import Noisy, step, {make.__name__} as make
        model, optimizer, compiled = Noisy(seed=5), make(), ft.jit(step)
        model.load_checkpoint("half", optimizer)
        for _ in range(3):
            compiled(model, optimizer)
        model.save_checkpoint("there{suffix}", optimizer)
    """)
    assert model.save_checkpoint(f"here{suffix}", optimizer).read_bytes() == Path(f"there{suffix}").read_bytes()


@pytest.mark.parametrize("saved_at", [0, 2])
def test_a_compiled_step_resumes_exactly_and_is_not_traced_again(saved_at):
    model, optimizer, compiled = Noisy(), groups(), ft.jit(step)
    for n in range(4):
        if n == saved_at:
            path, saved = model.save_checkpoint("c", optimizer), everything(model, optimizer)
        compiled(model, optimizer)
    want, optimizer.optimizers[0].lr = everything(model, optimizer), 7.0
    model.load_checkpoint(path, optimizer)
    assert_same(everything(model, optimizer), saved)
    for _ in range(saved_at, 4):
        compiled(model, optimizer)
    assert_same(everything(model, optimizer), want)
    assert compiled.cache_info().traces == 1


def test_settings_and_what_a_subclass_holds_are_restored():
    class Jittered(optim.Optimizer):
        def __init__(self, inner):
            super().__init__(0.0)
            self.inner, self.total, self._rng = inner, np.zeros(()), ft.random.default_rng()

        def update(self, model, grads):
            self.total += self._rng.random()
            self.inner.update(model, ft.tree.map(lambda g: g + self.total, grads))

    model, optimizer = Noisy(), Jittered(optim.Adam(0.3, betas=(0.5, 0.6), amsgrad=True))
    step(model, optimizer)
    path, twin, fresh = model.save_checkpoint("c", optimizer), Noisy(1), Jittered(adam())
    step(model, optimizer)
    twin.load_checkpoint(path, fresh)
    step(twin, fresh)
    assert_same(twin, model)
    assert repr(fresh.inner) == repr(optimizer.inner)


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    model, optimizer = Noisy(), groups()
    model.save_checkpoint("alone")
    step(model, optimizer)
    model.save_checkpoint("c", optimizer)
    ft.random.random()
    without_generator = Noisy(1)
    without_generator._rng = None
    for path, other, its_optimizer, message in [
        ("c", Noisy(1), adam(), "the optimizer is Adam, but MultiOptimizer, Adagrad, Adam in the file"),
        ("c", Noisy(1), optim.MultiOptimizer(("b", optim.Adagrad()), (None, optim.Adam())), "Adam had a schedule"),
        ("c", Noisy(1), optim.MultiOptimizer(("w", optim.Adagrad()), (None, adam())), "'b' is in another of the"),
        ("c", without_generator, groups(), "unexpected generator 'model._rng'"),
        ("alone", Noisy(1), adam(), "the file has no optimizer"),
    ]:
        before = everything(other, its_optimizer)
        with pytest.raises(ValueError, match=message):
            other.load_checkpoint(path, its_optimizer)
        assert_same(everything(other, its_optimizer), before)
    assert other.load_checkpoint("alone", its_optimizer, strict=False) == {"metadata": {}}


@each_format
def test_metadata(suffix):
    model, metadata = Noisy(), {"loss": np.float32(0.5), "best": float("inf"), "név": [np.arange(2), None]}
    want = {"loss": 0.5, "best": float("inf"), "név": [[0, 1], None]}
    path = _files.save_checkpoint(model, f"c{suffix}", metadata=metadata, extra=[1])
    assert model.load_checkpoint(path) == _files.read_header(path) == {"metadata": want, "extra": [1]}


@each_format
def test_a_failed_save_leaves_the_old_file(suffix, monkeypatch):
    def failing(descriptor):
        raise OSError("no space left")

    before = (path := Noisy().save_checkpoint(f"c{suffix}")).read_bytes()
    monkeypatch.setattr("os.fsync", failing)
    with pytest.raises(OSError, match="no space"):
        Noisy(1).save_checkpoint(path)
    assert (path.read_bytes(), list(Path().iterdir())) == (before, [path])


@each_format
def test_a_cut_file_is_refused(suffix):
    for save in (Noisy().save_weights, Noisy().save_checkpoint):
        whole = (path := save(f"m{suffix}")).read_bytes()
        for size in (len(whole) - 8, 40, 3, 0):
            path.write_bytes(whole[:size])
            with pytest.raises(ValueError, match=rf"cannot read m\{suffix}: .*cut short"):
                Noisy().load_weights(path)


@each_format
def test_no_flipped_bit_resumes_differently(suffix):
    model, optimizer, refused = holding(w=np.ones(2, "f4")), optim.SGD(0.5, 0.9), 0
    optimizer.update(model, {"w": np.ones(2)})
    whole, want = (path := model.save_checkpoint(f"c{suffix}", optimizer)).read_bytes(), everything(model, optimizer)
    for position, byte in enumerate(whole):
        path.write_bytes(whole[:position] + bytes([byte ^ 1 << position % 8]) + whole[position + 1 :])
        try:
            model.load_checkpoint(path, optimizer)
        except ft.Error as error:
            refused += str(error).startswith(f"cannot read {path}: ")
        else:
            assert_same(everything(model, optimizer), want)  # a zip file has fields that mean nothing
    assert refused > len(whole) * 0.7


def test_a_newer_checkpoint_is_refused():
    text = b'{"version": 2}'
    parts = {"header": text, "sha256": hashlib.sha256(text).digest()}
    np.savez("c.npz", **{f"__fusetrace__/{name}": np.frombuffer(part, "u1") for name, part in parts.items()})
    for load in (Noisy().load_checkpoint, Noisy().load_weights, _files.read_header):
        with pytest.raises(ValueError, match=r"c\.npz: its format version 2 is newer than 1\. Upgrade"):
            load("c")


def test_foreign_files_are_named_for_what_they_are():
    Path("old.pt").write_bytes(pickle.dumps({"w": [1.0]}))
    with zipfile.ZipFile("new.pt", "w") as archive:
        archive.writestr("new/data.pkl", pickle.dumps({}))
    np.savez("objects.npz", w=np.array([None]))
    np.save("one.npy", X)
    Path("pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("page.safetensors").write_text("<html>Not found</html>")
    write_safetensors("small", {"w": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}}, b"0")
    for path, cause in [
        ("old.pt", "a pickle"),
        ("new.pt", "a pickle"),
        ("objects.npz", "plain arrays"),
        ("one.npy", "np.savez"),
        ("pointer.safetensors", "git lfs pull"),
        ("page.safetensors", "neither safetensors nor npz"),
        ("small", "'w' is quantized as F8_E4M3"),
    ]:
        with pytest.raises(ValueError, match=f"cannot read {re.escape(path)}: .*{cause}"):
            Noisy().load_weights(path)


@each_format
def test_version_1_stays_readable(suffix):
    """The fixtures are never written again. They are one step on gradients of 2, from weights of 1."""
    model = holding(w=np.zeros(2, "f4"), b=np.zeros((), "f4"), rng=ft.random.default_rng())
    optimizer = model.optimizer_groups(("b", optim.SGD()), (None, optim.Adam(optim.exponential_decay(0.5, 0.5))))
    assert model.load_checkpoint(FIXTURES / f"checkpoint1{suffix}", optimizer) == {"metadata": {"epoch": 1}}
    assert (model.rng.random(), ft.random.random()) == tuple(ft.random.default_rng(n).random() for n in (1, 2))
    assert (list(model.w), model.b, optimizer.step) == ([0.5, 0.5], 0.5, 1)
    optimizer.update(model, {"w": np.full(2, 2), "b": 2})
    assert_same(model.parameters(), {"w": np.full(2, 0.25, "f4"), "b": np.array(-0.25, "f4")}, rtol=1e-6)


def test_a_compiled_model_draws_anew_until_eval():
    model = Noisy()
    model._rng, compiled = ft.random.default_rng(0), ft.jit(model)

    def run():
        model._rng._seed(0)  # so that only the mask differs
        return compiled(X)

    assert (run() != run()).any()
    model.eval()
    assert_same(run(), run())


def test_an_older_file_of_that_very_name_does_not_hide_a_save():
    model = nn.Linear(1, 1)
    model.save_weights("model").rename("model.bin")
    model.load_weights("model.bin").save_weights("model.bin")
    with pytest.raises(ValueError, match=r"both model\.bin and model\.bin\.safetensors"):
        model.load_weights("model.bin")
