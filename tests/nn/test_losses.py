"""What needs no PyTorch: known values, dtypes, labels, varying sizes and mistakes."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from oracle import assert_same, normal

import fusetrace as ft
from fusetrace import nn
from fusetrace.nn import losses

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])
X, LABELS = normal(4, 3, dtype="f4"), np.array([2, 0, 1, 1])
CHANCES = nn.softmax(normal(4, 3, seed=1))


@pytest.mark.parametrize(
    ("loss", "x", "target", "want"),
    [
        (losses.CrossEntropyLoss(), [[0, 0], [1e4, -1e4]], [0, 1], (np.log(2) + 2e4) / 2),
        (losses.CrossEntropyLoss(), [[0, np.log(3)]], [[0.5, 0.5]], np.log(4) - np.log(3) / 2),
        (losses.NLLLoss([1, 3]), [[-1, -2], [-3, -4], [-5, -6]], [0, 1, -100], 13 / 4),
        (losses.BCELoss(reduction="none"), [0.5, 0], [1, 1], [np.log(2), 100]),
        (losses.BCEWithLogitsLoss(pos_weight=[3]), [-1e4, 1e4], [True, False], 2e4),
        (losses.MSELoss(reduction="sum"), [1, 3], [0.0, 0.0], 10),
        (losses.L1Loss(), [1, -3], [0, 0], 2),
        (losses.SmoothL1Loss(reduction="none", beta=2), [1, 1e30], [0, 0], [0.25, 1e30]),
        (losses.HuberLoss("none", 2), [1, -5], [0, 0], [0.5, 8]),
        (losses.KLDivLoss(reduction="batchmean"), [[-1, -np.inf]], [[1.0, 0.0]], 1),
    ],
    ids=lambda value: type(value).__name__,
)
@both_ways
def test_known_values_in_float32(wrap, loss, x, target, want):
    assert_same(wrap(loss)(np.array(x, "f4"), np.array(target)), np.array(want, "f4")[()], rtol=1e-6)


@both_ways
@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.nll_loss])
@pytest.mark.parametrize("wrong", [-1, 3])
def test_a_label_out_of_range_raises(wrap, loss, wrong):
    labels = np.array([0, wrong, -100, 1])
    for f in (loss, ft.grad(loss), lambda x, labels: ft.vmap(loss)(x, labels)):
        with pytest.raises(IndexError, match=f"got {wrong}, .* below 3"):
            wrap(f)(X, labels)


@both_ways
def test_labels_of_any_integer_dtype(wrap):
    want = losses.cross_entropy(X, LABELS)
    for dtype in ("u1", "i4", "u8"):
        assert_same(wrap(losses.cross_entropy)(X, LABELS.astype(dtype)), want, rtol=1e-6)


@both_ways
def test_with_every_label_ignored_the_mean_is_nan_and_the_gradient_zero(wrap):
    value, gradient = wrap(ft.value_and_grad(losses.cross_entropy))(X, np.full(4, -100))
    assert np.isnan(value)
    assert not gradient.any()


def test_the_gradient_of_labels_has_no_scatter():
    has_scatter = lambda f: "scatter" in ft.lower(ft.grad(f), X, LABELS).dump("optimized")
    assert has_scatter(lambda x, labels: x[np.arange(4), labels].sum())
    assert not has_scatter(lambda x, labels: losses.cross_entropy(x, labels, np.ones(3)))


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (losses.CrossEntropyLoss(label_smoothing=0.1), LABELS),
        (losses.CrossEntropyLoss(np.arange(3.0), label_smoothing=0.1), CHANCES),
        (losses.BCELoss(np.arange(3.0)), CHANCES),
        (losses.KLDivLoss(reduction="batchmean"), CHANCES),
    ],
)
def test_the_batch_size_may_vary(loss, target, tmp_path):
    f = ft.value_and_grad(lambda x, target: loss(nn.sigmoid(x), target))
    specs = [ft.Spec(("batch", *a.shape[1:]), a.dtype) for a in (X, target)]
    ft.export_function(tmp_path / "f.ftfn", f, *specs)
    imported = ft.import_function(tmp_path / "f.ftfn")
    for n in (1, 4):
        assert_same(imported.call(X[:n], target[:n]), f(X[:n], target[:n]), rtol=1e-5, atol=1e-7)


@both_ways
@pytest.mark.parametrize(
    ("loss", "inputs", "options", "error", "message"),
    [
        (losses.mse_loss, (X[:, :1], X[:, 0]), {}, ValueError, r"target of shape \(4, 1\), not \(4,\)"),
        (losses.mse_loss, (X, X), {"reduction": "avg"}, ValueError, "'mean' or 'sum' or 'none'"),
        (losses.l1_loss, (LABELS, LABELS), {}, TypeError, "takes floats"),
        (losses.cross_entropy, (X, LABELS[:, None]), {}, ValueError, r"labels of shape \(4,\), not \(4, 1\)"),
        (losses.cross_entropy, (X, LABELS * 1.0), {}, TypeError, "integers as labels"),
        (losses.cross_entropy, (X, LABELS, np.ones(4)), {}, ValueError, r"weight of shape \(3,\)"),
        (losses.cross_entropy, (X, LABELS), {"label_smoothing": 2}, ValueError, "from 0 to 1"),
        (losses.cross_entropy, (X, CHANCES), {"ignore_index": 0}, ValueError, "only with integer labels"),
        (losses.binary_cross_entropy, (X, CHANCES), {}, ValueError, "For logits"),
        (losses.binary_cross_entropy_with_logits, (X, X, np.ones(4)), {}, ValueError, "broadcasts to"),
        (losses.huber_loss, (X, X), {"delta": 0}, ValueError, "delta above 0"),
        (losses.smooth_l1_loss, (X, X), {"beta": -1}, ValueError, "beta from 0 up"),
    ],
)
def test_mistakes(wrap, loss, inputs, options, error, message):
    with pytest.raises(error, match=message) as caught:
        wrap(loss)(*inputs, **options)
    assert isinstance(caught.value, ft.Error)


@both_ways
@pytest.mark.parametrize(
    ("loss", "value", "target", "want"),
    [
        (losses.MSELoss(), 1, np.zeros((2, 2048)), 1),
        (losses.L1Loss(reduction="sum"), 1, np.zeros((2, 2048)), 4096),
        (losses.KLDivLoss(reduction="batchmean"), -1, np.ones((2, 2048)), 2048),
        (losses.CrossEntropyLoss(), 0, np.full((2, 2048), 1 / 2048), 7.625),
        (losses.CrossEntropyLoss(label_smoothing=1), 0, np.array([0, 1]), 7.625),
    ],
    ids=["mean", "sum", "batchmean", "probabilities", "smoothing"],
)
def test_long_sums_of_bfloat16_keep_growing(loss, value, target, want, wrap):
    got = wrap(loss)(np.full((2, 2048), value, bfloat16), target)
    assert (got.dtype, float(got)) == (bfloat16, want)
