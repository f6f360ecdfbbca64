"""What needs no PyTorch: dtypes, transforms, builders, dropout, rotation, initialisers and mistakes."""

import copy
import math
import pickle
import sys

import numpy as np
import pytest
from oracle import assert_same, normal

import fusetrace as ft
from fusetrace import nn

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])
X = normal(3, 4, 6, dtype="f4")
first = lambda y: y[0] if isinstance(y, tuple) else y
ACTIVATIONS = "relu relu6 hardtanh leaky_relu elu celu selu gelu sigmoid logsigmoid hardsigmoid tanh silu hardswish"
ACTIVATIONS = [getattr(nn, name) for name in f"{ACTIVATIONS} softplus mish softsign softmax log_softmax".split()]
LAYERS = {
    "dense": lambda: nn.Sequential(nn.Flatten(), nn.Linear(24, 2), nn.PReLU(2), nn.GELU(), nn.Softmax()),
    "norms": lambda: nn.Parallel(nn.LayerNorm(6), nn.RMSNorm(6), nn.GroupNorm(2, 4), nn.BatchNorm1d(4)),
    "rotary": lambda: nn.Residual(nn.RotaryEmbedding(4)),
    "transformer": lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    "lstm": lambda: nn.LSTM(6, 3, 2, batch_first=True, dropout=0.5, bidirectional=True),
}


@pytest.fixture(autouse=True)
def _seeded():
    ft.random.seed(0)


@pytest.mark.parametrize("name", LAYERS)
def test_one_trace_trains_on_any_batch_size(name):
    plain = LAYERS[name]()
    twin = pickle.loads(pickle.dumps(plain))
    step = lambda layer: nn.value_and_grad(layer, lambda x: np.sin(first(layer(x))).mean())
    compiled = ft.jit(step(twin), shapeless=True)
    for x in (X, normal(5, 4, 6, dtype="f4")):
        ft.random.seed(1)
        want = step(plain)(x)
        ft.random.seed(1)
        assert_same((compiled(x), twin.parameters()), (want, plain.parameters()), rtol=1e-4, atol=1e-5)
    assert (compiled.cache_info().traces, want[0].dtype) == (1, np.float32)


@pytest.mark.parametrize("name", LAYERS)
def test_export_and_vmap(name, tmp_path):
    layer = LAYERS[name]().eval()
    call = lambda x: first(layer(x))
    ft.export_function(tmp_path / "f.ftfn", call, ft.Spec(("batch", 4, 6), np.float32))
    assert_same(ft.import_function(tmp_path / "f.ftfn").call(X), call(X), rtol=1e-4, atol=1e-5)
    assert_same(ft.vmap(call)(X[:, None])[:, 0], call(X), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("name", LAYERS)
def test_the_dtype_stays(name, dtype):
    assert first(LAYERS[name]().astype(dtype)(X.astype(dtype))).dtype == dtype


def test_sequence_length_may_vary():
    encoder, rotary, gru = nn.TransformerEncoderLayer(6, 2, 8).eval(), nn.RotaryEmbedding(6), nn.GRU(6, 2)
    f = ft.jit(lambda x: gru(encoder(rotary(x), is_causal=True)), shapeless=True)
    for x in (X[0], normal(9, 6, dtype="f4")):
        assert_same(f(x), f.__wrapped__(x), rtol=1e-4, atol=1e-5)
    assert f.cache_info().traces == 1


@both_ways
def test_activations_are_finite_at_large_inputs(wrap):
    functions = [*ACTIVATIONS, nn.GELU("tanh")]
    each = lambda x: [(f(x), ft.grad(lambda x, f=f: f(x).sum())(x)) for f in functions]
    for array in ft.tree.leaves(wrap(each)(np.array([-1e30, -200, 0, 200, 1e30], "f4"))):
        assert array.dtype == np.float32
        assert np.isfinite(array).all()


@both_ways
def test_relu_at_0_and_nan(wrap):
    assert list(wrap(ft.grad(lambda x: nn.relu(x).sum()))(np.array([-1.0, 0, 1]))) == [0, 0, 1]
    assert np.isnan(wrap(nn.relu)(np.array([np.nan])))


@both_ways
def test_inplace_writes_to_the_input(wrap):
    x = X.copy()
    assert_same((wrap(nn.SiLU(inplace=True))(x), x), (nn.silu(X),) * 2, rtol=1e-6)
    gradient = lambda layer: wrap(ft.grad(lambda x: layer(x * 2).sum()))(X)
    assert_same(gradient(nn.SiLU(inplace=True)), gradient(nn.SiLU()))


@both_ways
def test_exact_gelu_needs_no_scipy(wrap, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    monkeypatch.setitem(sys.modules, "scipy.special", None)
    x = np.array([-2, 0.5, 3])
    assert_same(wrap(nn.gelu)(x), np.array([a * math.erfc(-a / 2**0.5) / 2 for a in x]), rtol=1e-13)


def test_normalization_survives_large_means_and_float16():
    want = nn.LayerNorm(6)(X)
    assert_same(nn.LayerNorm(6)(X + 1000), want, atol=1e-3)
    assert_same(nn.LayerNorm(6, dtype="f2")((X * 1000).astype("f2")), want.astype("f2"), atol=5e-3)


@both_ways
def test_dropout(wrap):
    layer, x = nn.Dropout(0.75), np.ones(4000, "f4")
    f = wrap(layer)
    once, again = f(x), f(x)
    assert (set(once), once.dtype) == ({0, 4}, np.float32)
    assert abs(once.mean() - 1) < 0.1
    assert (once != again).any()
    layer.eval()
    assert_same((f(x), wrap(nn.Dropout(1))(x)), (x, 0 * x))


def test_attention_drops_weights_only_in_training():
    layer = nn.MultiheadAttention(6, 1, dropout=0.5)
    dropped, whole = layer(X, X, X)[1], layer.eval()(X, X, X)[1]
    assert 0 < (dropped == 0).mean() < 1
    assert_same(dropped, np.where(dropped == 0, 0, 2 * whole))


def test_is_causal_needs_no_mask():
    layer = nn.MultiheadAttention(6, 2)
    assert_same(layer(X, X, X, is_causal=True), layer(X, X, X, attn_mask=~np.tri(3, dtype=bool)))


@both_ways
@pytest.mark.parametrize(("interleaved", "real", "imaginary"), [(False, [0, 1], [2, 3]), (True, [0, 2], [1, 3])])
def test_rotation_is_a_complex_product(wrap, interleaved, real, imaginary):
    f = wrap(nn.RotaryEmbedding(4, 100, interleaved))
    for offset in (0, np.int64(5), np.int64(10**6)):
        turned = (X[..., real] + 1j * X[..., imaginary]) * np.exp(1j * (offset + np.arange(4))[:, None] * [1, 0.1])
        want = X.copy()
        want[..., real], want[..., imaginary] = turned.real, turned.imag
        assert_same(f(X, offset), want, atol=1e-6)


@both_ways
@pytest.mark.parametrize("wrong", [-1, 5])
def test_embedding_refuses_ids_out_of_range(wrap, wrong):
    with pytest.raises(IndexError, match=f"Embedding got {wrong}, .* below 5"):
        wrap(nn.Embedding(5, 2))(np.array([1, wrong]))


def test_sequential():
    a, b, c = nn.Linear(6, 2), nn.Linear(2, 2, bias=False), nn.Identity()
    net = nn.Sequential({"stem": a, "act": nn.relu}).append(ft.checkpoint(b)).append(c)
    assert net.parameter_paths() == ["2.weight", "stem.bias", "stem.weight"]
    assert (len(net), net[0], net["stem"], net.stem, net[-1], list(net)[1]) == (4, a, a, a, c, nn.relu)
    assert net[2:].append(nn.PReLU()).append(c).parameter_paths() == ["2.weight", "4.weight"]
    f = ft.jit(net)
    assert_same(f(X), b(nn.relu(a(X))), atol=1e-5)
    net[1] = nn.Lambda(np.tanh)
    assert_same(f(X), b(np.tanh(a(X))), atol=1e-5)
    assert_same(copy.deepcopy(net)(X), net(X))


@both_ways
def test_branches_and_stacks(wrap):
    a, b = nn.Linear(6, 2), nn.Linear(6, 2)
    assert_same(wrap(nn.Parallel(a, b))(X), a(X) + b(X), atol=1e-5)
    assert_same(wrap(nn.Residual(a, b))(X), a(X) + b(X), atol=1e-5)
    assert_same(wrap(nn.Parallel({"a": a, "b": b}, join="concat", dim=1))(X), np.hstack([a(X), b(X)]), atol=1e-5)
    stack = nn.Repeat(2, nn.TransformerEncoderLayer, 6, 2, 8, dropout=0)
    assert (stack[0].linear1.weight != stack[1].linear1.weight).all()
    assert_same(wrap(stack)(X, is_causal=True), stack[1](stack[0](X, is_causal=True), is_causal=True), atol=1e-5)


def test_initialisers():
    class Net(nn.Module):
        rotation = nn.param((3, 2, 4), init=nn.init.orthogonal(2))
        cut = nn.param(1000, init=nn.init.trunc_normal(a=0, b=0.5), dtype="f8")
        identity = nn.param((2, 3), init=nn.init.eye())
        half = nn.buffer(2, init=nn.init.constant(0.5))

    net = Net()
    rows = net.rotation.reshape(3, 8)
    assert_same(rows @ rows.T, 4 * np.eye(3, dtype="f4"), atol=1e-5)
    assert 0 < net.cut.min() < 0.01 < 0.49 < net.cut.max() < 0.5
    assert_same((net.identity, net.half), (np.eye(2, 3, dtype="f4"), np.full(2, 0.5, "f4")))


def test_a_large_draw_has_the_bits_of_a_plain_one():
    large = nn.init.normal(1, 2)((600, 500), np.float32)
    ft.random.seed(0)
    assert_same(large, ft.random.normal(1, 2, (600, 500)).astype("f4"))


@both_ways
@pytest.mark.parametrize(
    ("make", "inputs", "error", "message"),
    [
        (lambda: nn.Linear(5, 2), [X], ValueError, r"Linear takes input of shape \(..., 5\), not \(3, 4, 6\)"),
        (lambda: nn.LayerNorm((3, 6)), [X], ValueError, r"\(..., 3, 6\)"),
        (lambda: nn.GroupNorm(2, 6), [X], ValueError, r"\(batch, 6, ...\)"),
        (lambda: nn.BatchNorm2d(4), [X], ValueError, r"\(batch, 4, height, width\)"),
        (lambda: nn.BatchNorm1d(6), [X[0, :1]], ValueError, "more than one value"),
        (lambda: nn.PReLU(6), [X], ValueError, r"\(batch, 6, ...\)"),
        (lambda: nn.Embedding(5, 2), [X], TypeError, "takes integers"),
        (lambda: nn.Flatten(2, 1), [X], ValueError, "cannot join axes 2 to 1"),
        (nn.Softmax, [X], ValueError, "needs `dim`"),
        (lambda: nn.MultiheadAttention(6, 2), [X, X, X[:2]], ValueError, r"value of shape \(3, 4, 6\)"),
        (lambda: nn.MultiheadAttention(6, 2), [X, X, X, np.ones((3, 4))], ValueError, r"mask of shape \(4, 3\)"),
        (lambda: nn.MultiheadAttention(6, 2), [X, X, X, np.ones((4, 3), int)], TypeError, "bools or floats"),
        (lambda: nn.RotaryEmbedding(8), [X], ValueError, "turns 8 features"),
        (lambda: nn.GRU(6, 2), [X, np.ones((4, 2))], ValueError, r"hx of shape \(1, 4, 2\)"),
        (lambda: nn.LSTM(6, 2), [X, np.ones((1, 4, 2))], ValueError, "a pair"),
        (lambda: nn.Sequential(nn.RNN(6, 2), nn.Linear(2, 2)), [X], TypeError, "pass on its first part"),
        (lambda: nn.Residual(nn.Linear(6, 1)), [X], ValueError, r"\(3, 4, 6\), not \(3, 4, 1\)"),
    ],
)
def test_wrong_inputs(wrap, make, inputs, error, message):
    with pytest.raises(error, match=message) as caught:
        wrap(make())(*inputs)
    assert isinstance(caught.value, ft.Error)


def test_wrong_options():
    for make, error, message in [
        (lambda: nn.Linear(2.5, 1), ValueError, "in_features"),
        (lambda: nn.Embedding(3, 1, 3), ValueError, "padding_idx"),
        (lambda: nn.Dropout(2), ValueError, "from 0 to 1"),
        (lambda: nn.GELU("fast"), ValueError, "'none' or 'tanh'"),
        (lambda: nn.GroupNorm(2, 3), ValueError, "equal groups"),
        (lambda: nn.MultiheadAttention(6, 4), ValueError, "equal heads"),
        (lambda: nn.RotaryEmbedding(3), ValueError, "even"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, "instance"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, "Unpack"),
        (lambda: nn.Sequential({"train": nn.ReLU()}), ValueError, "cannot name a block 'train'"),
        (lambda: nn.Sequential()[0], IndexError, "none at 0"),
        (lambda: nn.Sequential()["head"], KeyError, "no 'head'"),
        (lambda: nn.Repeat(2, nn.Linear(1, 1)), TypeError, "its own weights"),
        (lambda: nn.Parallel(nn.ReLU(), dim=1), ValueError, "only with join='concat'"),
        (lambda: nn.init.zeros((2,), np.float32), TypeError, r"init=nn.init.zeros\(\)"),
        (lambda: nn.init.xavier_normal()((2,), np.float32), ValueError, "outputs, inputs"),
        (lambda: nn.init.kaiming_normal(0.2, nonlinearity="relu"), ValueError, "only for 'leaky_relu'"),
        (lambda: nn.init.trunc_normal(mean=50), ValueError, "a thousandth"),
    ]:
        with pytest.raises(error, match=message):
            make()


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_dropout_with_one_recurrent_layer_warns(kind):
    with pytest.warns(UserWarning, match="only between layers") as caught:
        kind(2, 2, dropout=0.5)
    assert caught[0].filename == __file__


@both_ways
def test_sums_of_float16_do_not_overflow(wrap):
    logits, large = np.zeros((1, 2**16), "f2"), np.full((1, 64, 64), 100, "f2")
    for result, right in [
        (wrap(nn.softmax)(logits), 2.0**-16),
        (wrap(nn.losses.cross_entropy)(logits, np.array([0])), 16 * math.log(2)),
        (wrap(nn.scaled_dot_product_attention)(large, large, large), 100),
        (wrap(nn.AvgPool2d(64))(large), 100),
    ]:
        assert result.dtype == np.float16 and (result == np.float16(right)).all()


@both_ways
def test_a_numpy_scale_keeps_attention_in_float32(wrap):
    result = wrap(nn.scaled_dot_product_attention)(X, X, X, scale=1 / np.sqrt(4))
    assert_same(result, wrap(nn.scaled_dot_product_attention)(X, X, X, scale=0.5))


def test_calls_as_in_pytorch():
    conv = nn.Conv1d(4, 2, 3, padding=1, padding_mode="reflect")
    conv.padding = (0,)
    assert nn.Identity(54, unused=1)(nn.MaxPool1d(2)(input=conv(input=X))).shape == (3, 2, 2)
    with pytest.raises(TypeError, match="Conv1d takes an array as input, not a tuple"):
        conv((X, X))
    with pytest.raises(ValueError, match=r"Conv1d takes bias of shape \(2,\), not \(3,\)"):
        nn.conv1d(X, conv.weight, np.ones(3))


def test_dropout2d_drops_whole_channels():
    layer, x = nn.Dropout2d(0.25), np.ones((40, 50, 2, 3))
    y = ft.jit(layer)(x)
    assert (y == y[..., :1, :1]).all() and set(y.flat) == {0, 4 / 3} and 0.2 < (y == 0).mean() < 0.3
    assert layer.eval()(x) is x


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 5]])
def test_bags_refuse_bad_offsets(offsets):
    with pytest.raises(ValueError, match="offsets that start at 0"):
        ft.jit(nn.EmbeddingBag(5, 2))(np.arange(4), np.array(offsets))
