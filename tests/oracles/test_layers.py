"""Layers agree with PyTorch's in values, gradients and buffers, given its weights by name."""

import inspect

import numpy as np
import pytest
import torch
from oracle import normal

import fusetrace as ft
from fusetrace import nn

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])
is_float = lambda x: isinstance(x, np.ndarray) and x.dtype.kind == "f"


def close(got, want):
    np.testing.assert_allclose(got, want.detach().numpy(), rtol=1e-9, atol=1e-11, strict=True)


def arrays_of(layer):
    return dict(zip(ft.tree.paths(layer.parameters()), ft.tree.leaves(layer.parameters())))


def twins(name, *args, **kwargs):
    """Ours and PyTorch's in float64, with weights that are neither 0 nor 1."""
    torch.manual_seed(0)
    ours, theirs = getattr(nn, name)(*args, **kwargs).astype("f8"), getattr(torch.nn, name)(*args, **kwargs).double()
    for tensor in theirs.state_dict().values():
        tensor += torch.rand_like(tensor) / 4 if tensor.is_floating_point() else 0
    assert ours.parameter_paths() == sorted(theirs.state_dict())
    assert set(ft.tree.paths(ours.trainable_parameters())) == set(dict(theirs.named_parameters()))
    return ours.update({path: x.numpy() for path, x in theirs.state_dict().items()}), theirs


def compare(wrap, ours, theirs, *inputs, **options):
    """One plain call and one differentiated call of each."""
    tensor = lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x
    leaves, structure = ft.tree.flatten(inputs)
    tensors = [tensor(x).requires_grad_(is_float(x)) for x in leaves]
    their_call = lambda: theirs(*ft.tree.unflatten(structure, tensors), **{k: tensor(x) for k, x in options.items()})
    got, want = wrap(ours)(*inputs, **options), their_call()
    outputs = lambda tree: [x for part in tree for x in outputs(part)] if isinstance(tree, tuple) else [tree]
    for a, b in zip(outputs(got), outputs(want), strict=True):
        assert (a is None) == (b is None)
        a is None or close(a, b)

    weights = [None if x is None else normal(*x.shape, seed=9) for x in outputs(got)]
    total = lambda tree, convert: sum((x * convert(w)).sum() for x, w in zip(outputs(tree), weights) if w is not None)
    floats = {n: x for n, x in enumerate(leaves) if is_float(x)}

    def loss(layer, floats, options):
        given = ft.tree.unflatten(structure, [floats.get(n, x) for n, x in enumerate(leaves)])
        return total(layer(*given, **options), np.asarray)

    by_layer, by_input = wrap(ft.grad(loss, (0, 1)))(ours, floats, options)
    theirs.zero_grad()
    total(their_call(), torch.tensor).backward()
    for n, gradient in by_input.items():
        close(gradient, tensors[n].grad)
    for path, parameter in theirs.named_parameters():
        close(arrays_of(by_layer)[path], parameter.grad)
    for path, buffer in theirs.named_buffers():
        close(arrays_of(ours)[path], buffer)


def case(name, *args, **kwargs):
    return name, args, kwargs


KINKS = np.array([[-1e4, -800, -30, -6, -3, -1, -0.3, 0], [1e-9, 0.7, 1, 3, 6, 19, 21, 1e4]])
PLAIN = "ReLU ReLU6 Hardtanh LeakyReLU PReLU ELU CELU SELU GELU Sigmoid LogSigmoid Hardsigmoid Tanh SiLU Hardswish"
ACTIVATIONS = [case(name) for name in f"{PLAIN} Softplus Mish Softsign GLU".split()]
ACTIVATIONS += [case("LeakyReLU", 0.3), case("PReLU", 8), case("ELU", 0.5), case("CELU", 2.0), case("GELU", "tanh")]
ACTIVATIONS += [case("Softplus", 2.0, 5.0), case("Hardtanh", -3.0, 0.7), case("Softmax", 0), case("LogSoftmax", -1)]


@both_ways
@pytest.mark.parametrize("made", [made for made in ACTIVATIONS if made[0] != "Hardsigmoid"], ids=str)
def test_activations(wrap, made):
    compare(wrap, *twins(made[0], *made[1]), KINKS)


@both_ways
def test_hardsigmoid(wrap):
    """PyTorch's slope is 1/6 rounded to float32 in every dtype, so the comparison is in float32."""
    x = torch.tensor(KINKS, dtype=torch.float32, requires_grad=True)
    (y := torch.nn.Hardsigmoid()(x)).sum().backward()
    given = KINKS.astype("f4")
    np.testing.assert_array_equal(wrap(nn.Hardsigmoid())(given), y.detach().numpy(), strict=True)
    np.testing.assert_array_equal(wrap(ft.grad(lambda x: nn.hardsigmoid(x).sum()))(given), x.grad.numpy(), strict=True)


@both_ways
@pytest.mark.parametrize(
    ("made", "shape"),
    [
        (case("Linear", 4, 3), (2, 5, 4)),
        (case("Linear", 4, 3, False), (4,)),
        (case("PReLU", 3), (2, 3, 4)),
        (case("Flatten"), (2, 3, 4)),
        (case("Flatten", 0, -2), (2, 3, 4)),
        (case("LayerNorm", 4), (2, 3, 4)),
        (case("LayerNorm", (3, 4), 0.1, bias=False), (2, 3, 4)),
        (case("LayerNorm", 4, elementwise_affine=False), (4,)),
        (case("RMSNorm", 4), (2, 3, 4)),
        (case("RMSNorm", [3, 4], 0.1, False), (2, 3, 4)),
        (case("GroupNorm", 2, 6), (2, 6, 3, 2)),
        (case("GroupNorm", 2, 6, 0.1, False), (2, 6)),
    ],
    ids=str,
)
def test_layers_of_one_input(wrap, made, shape):
    compare(wrap, *twins(made[0], *made[1], **made[2]), normal(*shape))


@both_ways
@pytest.mark.parametrize("padding", [None, 0, -2])
def test_embedding(wrap, padding):
    compare(wrap, *twins("Embedding", 5, 3, padding), np.array([[0, 3, 3], [4, 0, 1]]))


@both_ways
@pytest.mark.parametrize(
    ("made", "shape"),
    [
        (case("BatchNorm1d", 3), (5, 3)),
        (case("BatchNorm1d", 3, 0.1, None, False), (2, 3, 4)),
        (case("BatchNorm2d", 3, momentum=0.3), (2, 3, 4, 2)),
        (case("BatchNorm2d", 3, track_running_stats=False, bias=False), (1, 3, 4, 2)),
    ],
    ids=str,
)
def test_batch_norm(wrap, made, shape):
    ours, theirs = twins(made[0], *made[1], **made[2])
    for seed, training in enumerate([True, True, False]):
        compare(wrap, ours.train(training), theirs.train(training), normal(*shape, seed=seed) + 3)


PADDING, FUTURE = np.arange(5) >= np.array([[5], [3]]), np.arange(5) > np.arange(3)[:, None]


@both_ways
@pytest.mark.parametrize(
    ("settings", "shapes", "options"),
    [
        ({}, [(3, 2, 6), (5, 2, 6), (5, 2, 6)], {"key_padding_mask": PADDING, "attn_mask": FUTURE}),
        ({"bias": False}, [(3, 6), (5, 6), (5, 6)], {"attn_mask": normal(2, 3, 5), "key_padding_mask": normal(5)}),
        (
            {"kdim": 4, "vdim": 7, "batch_first": True},
            [(2, 3, 6), (2, 5, 4), (2, 5, 7)],
            {"attn_mask": normal(4, 3, 5), "average_attn_weights": False},
        ),
        (
            {"add_bias_kv": True, "add_zero_attn": True},
            [(3, 2, 6), (5, 2, 6), (5, 2, 6)],
            {"key_padding_mask": PADDING, "attn_mask": FUTURE},
        ),
        (
            {"batch_first": True},
            [(3, 6), (5, 6), (5, 6)],
            {"attn_mask": FUTURE, "is_causal": True, "need_weights": False},
        ),
        ({}, [(3, 2, 6), (5, 2, 6), (5, 2, 6)], {"key_padding_mask": PADDING | PADDING[:, 4:], "need_weights": False}),
    ],
)
def test_multihead_attention(wrap, settings, shapes, options):
    inputs = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    compare(wrap, *twins("MultiheadAttention", 6, 2, **settings), *inputs, **options)


@both_ways
@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"attn_mask": FUTURE, "scale": 0.3}, {"attn_mask": normal(3, 5)}]
)
def test_scaled_dot_product_attention(wrap, options):
    class Theirs(torch.nn.Module):
        forward = staticmethod(torch.nn.functional.scaled_dot_product_attention)

    inputs = normal(2, 3, 4), normal(2, 5, 4, seed=1), normal(2, 5, 6)
    compare(wrap, nn.Lambda(nn.scaled_dot_product_attention), Theirs(), *inputs, **options)


@both_ways
@pytest.mark.parametrize(
    ("settings", "shape", "options"),
    [
        ({}, (5, 2, 6), {"src_key_padding_mask": PADDING}),
        (
            {"activation": "gelu", "layer_norm_eps": 0.1, "batch_first": True, "norm_first": True, "bias": False},
            (2, 3, 6),
            {"src_mask": FUTURE[:, :3], "is_causal": True},
        ),
    ],
)
def test_transformer_encoder_layer(wrap, settings, shape, options):
    compare(wrap, *twins("TransformerEncoderLayer", 6, 2, 7, 0.0, **settings), normal(*shape), **options)


@both_ways
@pytest.mark.parametrize(
    ("made", "shape", "state"),
    [
        (case("RNN", 3, 4), (5, 2, 3), None),
        (case("RNN", 3, 4, 2, "relu", False, True), (5, 3), normal(2, 4)),
        (case("GRU", 3, 4, 2, batch_first=True, bidirectional=True), (2, 5, 3), normal(4, 2, 4)),
        (case("GRU", 3, 4, 2, dropout=1.0), (5, 3), None),
        (case("LSTM", 3, 4, bidirectional=True), (5, 2, 3), None),
        (case("LSTM", 3, 4, 2, proj_size=2), (5, 3), (normal(2, 2), normal(2, 4))),
    ],
)
def test_recurrent_layers(wrap, made, shape, state):
    compare(wrap, *twins(made[0], *made[1], **made[2]), normal(*shape), *([] if state is None else [state]))


@pytest.mark.parametrize(
    "made",
    [
        case("Linear", 900, 1100),
        case("Embedding", 90, 70, 3),
        case("PReLU", 5),
        case("BatchNorm2d", 5),
        case("GroupNorm", 2, 6),
        case("RMSNorm", 5),
        case("MultiheadAttention", 1200, 2, add_bias_kv=True, kdim=9, vdim=30),
        case("TransformerEncoderLayer", 1024, 2, 1100),
        case("LSTM", 30, 300, proj_size=20),
    ],
    ids=str,
)
def test_initial_values_have_the_same_distribution(made):
    """The tolerances are over four standard errors for 1,000 draws, which each random array has."""
    name, args, kwargs = made
    torch.manual_seed(0)
    ft.random.seed(0)
    ours = arrays_of(getattr(nn, name)(*args, **kwargs))
    for path, tensor in getattr(torch.nn, name)(*args, **kwargs).state_dict().items():
        got, want = ours[path], tensor.numpy()
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert abs(got.mean() - want.mean()) <= 0.2 * want.std(), path
        assert abs(got.std() - want.std()) <= 0.15 * want.std(), path
        assert (abs(got).max() > 2 * got.std()) == (abs(want).max() > 2 * want.std()), path  # uniform or normal


@pytest.mark.parametrize(
    "made",
    [
        case("uniform", -1, 3),
        case("normal", 1, 3),
        case("trunc_normal", 1, 2),
        case("xavier_uniform", 2),
        case("xavier_normal"),
        case("kaiming_uniform", 5**0.5),
        case("kaiming_normal", 0, "fan_out", "tanh"),
        case("orthogonal", 2),
    ],
    ids=str,
)
def test_initialisers(made):
    torch.manual_seed(0)
    ft.random.seed(0)
    got = getattr(nn.init, made[0])(*made[1])((200, 50, 3), np.float32)
    want = getattr(torch.nn.init, made[0] + "_")(torch.empty(200, 50, 3), *made[1]).numpy()
    levels = np.linspace(0.05, 0.95, 10)
    np.testing.assert_allclose(np.quantile(got, levels), np.quantile(want, levels), atol=0.08 * want.std())


def test_arguments_have_pytorchs_names_order_and_defaults():
    def positional(function):
        listed = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in listed if p.kind == p.POSITIONAL_OR_KEYWORD]

    names = {made[0] for made in ACTIVATIONS} | {"Linear", "Embedding", "LayerNorm", "RMSNorm", "GroupNorm", "Flatten"}
    for name in names | {"BatchNorm1d", "BatchNorm2d", "Dropout", "MultiheadAttention"}:
        ours, theirs = getattr(nn, name), getattr(torch.nn, name)
        for mine, other in [(ours.__init__, theirs.__init__), (ours.__call__, theirs.forward)]:
            got, want = positional(mine), positional(other)
            assert got == want[: len(got)], name


@both_ways
@pytest.mark.parametrize("norm_first", [False, True])
def test_decoder_layer(wrap, norm_first):
    layers = twins("TransformerDecoderLayer", 8, 2, 12, dropout=0.0, norm_first=norm_first, batch_first=True)
    masks = {"tgt_mask": ~np.tri(5, dtype=bool), "memory_key_padding_mask": np.arange(7) > np.array([[3], [6]])}
    compare(wrap, *layers, normal(2, 5, 8), normal(2, 7, 8, seed=1), tgt_is_causal=True, **masks)


@both_ways
@pytest.mark.parametrize("kind", ["Encoder", "Decoder"])
def test_stacks(wrap, kind):
    def stack(library):
        layer = getattr(library, f"Transformer{kind}Layer")(8, 2, 12, dropout=0.0, batch_first=True)
        return getattr(library, f"Transformer{kind}")(layer, 2, library.LayerNorm(8))

    ours, theirs = stack(nn).astype("f8"), stack(torch.nn).double()
    assert ours.parameter_paths() == sorted(theirs.state_dict())
    ours.update({path: x.numpy() for path, x in theirs.state_dict().items()})
    mask = {"mask" if kind == "Encoder" else "tgt_mask": ~np.tri(5, dtype=bool)}
    compare(wrap, ours, theirs, *normal(1 if kind == "Encoder" else 2, 3, 5, 8), **mask)


@both_ways
@pytest.mark.parametrize("options", [{}, {"stride": (1, 2, 1), "padding": 1, "groups": 2, "dilation": (1, 1, 2)}])
def test_conv3d(wrap, options):
    compare(wrap, *twins("Conv3d", 2, 4, (2, 3, 2), **options), normal(2, 2, 4, 6, 5))


@both_ways
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear"])
def test_upsample(wrap, mode):
    x = normal(2, 2, *{"linear": [7], "trilinear": [3, 5, 4]}.get(mode, [7, 5]))
    sizes = [{"size": 11}, {"size": 1}, {"scale_factor": 2}, {"scale_factor": 0.7}, {"scale_factor": 1.15}]
    for options in [*sizes, {"scale_factor": 1.7, "recompute_scale_factor": True}]:
        for corners in [None] if "nearest" in mode else [False, True]:
            compare(wrap, *twins("Upsample", mode=mode, align_corners=corners, **options), x)


@both_ways
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"include_last_offset": True}], ids=str)
def test_embedding_bag(wrap, mode, options):
    ids, layers = np.array([1, 2, 4, 4, 2, 0, 9, 2]), twins("EmbeddingBag", 10, 3, mode=mode, **options)
    compare(wrap, *layers, ids, np.array([0, 4, 4, 5, 8]))
    compare(wrap, *twins("EmbeddingBag", 10, 3, mode=mode, padding_idx=options.get("padding_idx")), ids.reshape(2, 4))
    if mode == "sum":
        compare(wrap, *layers, ids, np.array([0, 3, 8]), normal(8))


@both_ways
@pytest.mark.parametrize("mask", [None, normal(6, 4, 5), normal(2, 1, 4, 5) > -2, normal(4, 5)])
def test_grouped_heads(wrap, mask):
    q, k, v = normal(2, 6, 4, 3), normal(2, 2, 5, 3, seed=1), normal(2, 2, 5, 7, seed=2)
    tensors = [None if x is None else torch.tensor(x) for x in (q, k, v, mask)]
    want = torch.nn.functional.scaled_dot_product_attention(*tensors, enable_gqa=True)
    close(wrap(nn.scaled_dot_product_attention)(q, k, v, mask, enable_gqa=True), want)


@both_ways
@pytest.mark.parametrize("classes", [-1, 7])
def test_one_hot(wrap, classes):
    ids = np.array([[4, 0], [1, 1]])
    close(wrap(nn.one_hot)(ids, classes), torch.nn.functional.one_hot(torch.tensor(ids), classes))
