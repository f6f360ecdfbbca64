"""`nn.quantize`, and weights that come in shards."""

import copy
import json
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from oracle import assert_same, normal
from safetensors.numpy import save_file

import fusetrace as ft
from fusetrace import nn

IDS = np.arange(12).reshape(2, 6) * 7


def tied():
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 100, bias=False))
    model[3].weight = model[0].weight
    return model


@pytest.mark.parametrize(("bits", "group_size"), [(8, 32), (4, 32), (4, 64), (8, 2)])
def test_each_weight_is_within_half_a_step(bits, group_size):
    table = nn.Embedding(50, 64, padding_idx=0)
    groups = table.weight.reshape(50, -1, group_size)
    got = nn.QuantizedEmbedding.from_embedding(table, group_size, bits)(np.arange(50)).reshape(groups.shape)
    assert (abs(got - groups) <= np.ptp(groups, -1, keepdims=True) / (2**bits - 1) / 2 + 1e-6).all()


@pytest.mark.parametrize("bits", [8, 4])
def test_a_model_computes_with_its_rounded_weights_and_saves_loads_and_exports(bits, tmp_path):
    original = tied()
    model = nn.quantize(copy.deepcopy(original), bits)
    assert model[3].weight is model[0].weight
    assert (model[0].weight.nbytes, model.trainable_parameter_count()) == (100 * 64 * bits // 8, 0)
    original.update({"0.weight": model[0](np.arange(100)), "1.weight": (model[1](np.eye(64)) - model[1].bias).T})
    for ids in (IDS, IDS[0, :1]):
        assert_same(ft.jit(model)(ids), original(ids), atol=1e-4)
    assert_same(model[0].as_linear(x := normal(64, dtype="f4")), original[0].as_linear(x), atol=1e-4)

    other = nn.quantize(tied(), bits).load_weights(model.save_weights(tmp_path / "q"))
    assert_same(other(IDS), model(IDS))
    ft.export_function(tmp_path / "q.ftfn", model, IDS)
    assert_same(ft.import_function(tmp_path / "q.ftfn").call(IDS), model(IDS), atol=1e-4)


def test_gradients_pass_through_and_halves_stay_halves():
    layer = nn.QuantizedLinear(64, 5, bits=4)
    assert_same(ft.grad(lambda x: layer(x)[2])(np.ones(64)), layer(np.eye(64))[:, 2] - layer.bias[2], atol=1e-6)
    assert nn.quantize(tied().astype(bfloat16))(IDS).dtype == bfloat16


def test_a_new_layer_starts_as_its_float_kind_would():
    ft.random.seed(0)
    made = nn.Sequential(nn.QuantizedEmbedding(100, 64, bits=4), nn.QuantizedLinear(64, 5, bits=4))
    ft.random.seed(0)
    converted = nn.quantize(nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 5)), bits=4)
    assert_same(made.parameters(), converted.parameters())
    assert (repr(made), made.trainable_parameter_count()) == (repr(converted), 0)


def test_a_large_layer_never_holds_all_of_its_floats(monkeypatch):
    monkeypatch.setattr("fusetrace.nn._layers.quantized._BLOCK_SIZE", 3 * 1024)
    tracemalloc.start()
    try:
        table = nn.QuantizedEmbedding(1000, 1024, bits=4)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1000 * 1024 * 4
    rows = table(np.arange(1000))
    assert len(np.unique(rows, axis=0)) == 1000
    again = nn.QuantizedEmbedding.from_embedding(nn.Embedding(1000, 1024).update({"weight": rows}), bits=4)
    assert_same(again.weight, table.weight)


def test_a_layer_that_does_not_fit_changes_nothing_unless_it_is_left_out():
    model = nn.Sequential(nn.Linear(64, 10), nn.Linear(10, 3))
    for options, message in [({}, "'1' needs an even group_size that divides the 10"), ({"bits": 3}, "4 or 8 bits")]:
        with pytest.raises(ValueError, match=message):
            nn.quantize(model, **options)
    assert type(model[0]) is nn.Linear
    nn.quantize(model, class_predicate=lambda path, layer: path == "0")
    assert (type(model[0]), type(model[1])) == (nn.QuantizedLinear, nn.Linear)
    with pytest.raises(ValueError, match="from_linear"):
        nn.quantize(model[1])
    model[1].weight[0, 0] = np.nan
    with pytest.raises(ValueError, match="not finite"):
        nn.quantize(model, group_size=2)


@pytest.fixture
def shards(tmp_path):
    """The folder's index."""
    save_file({"weight": np.full((2, 3), 2, bfloat16)}, tmp_path / "model-1-of-2.safetensors")
    save_file({"bias": np.full(2, 3, np.float32)}, tmp_path / "model-2-of-2.safetensors")
    places = {"weight": "model-1-of-2.safetensors", "bias": "model-2-of-2.safetensors"}
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return index


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_or_its_folder(encoding, shards):
    shards.write_text(shards.read_text().replace(", ", ",\r\n"), encoding)
    (shards.parent / "._model.safetensors.index.json").write_bytes(b"\0\5")  # as macOS leaves in an archive
    for path in (shards, str(shards.parent)):
        assert nn.Linear(3, 2).load_weights(path)(np.ones(3)).tolist() == [9, 9]


def test_a_folder_with_one_file(tmp_path):
    (model := nn.Linear(3, 2)).save_weights(tmp_path / "model")
    assert_same(nn.Linear(3, 2).load_weights(tmp_path).weight, model.weight)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2-of", "3-of", "shard model-3-of-2.safetensors is missing"),
        ("2-of", "1-of", "lists 'bias' in model-1-of-2"),
        ("model-2", "../model-2", "outside of its folder"),
        ("weight_map", "map", "not an index"),
        ("}}", "", "not JSON"),
    ],
)
def test_a_bad_index_changes_nothing(old, new, message, shards):
    shards.write_text(shards.read_text().replace(old, new))
    model = nn.Linear(3, 2)
    with pytest.raises(ValueError, match=message):
        model.load_weights(shards.parent)
    assert abs(model.weight).max() < 1


def test_shards_without_their_index(shards):
    shards.unlink()
    with pytest.raises(IsADirectoryError, match="has both model-1"):
        nn.Linear(3, 2).load_weights(shards.parent)


def test_from_linear_is_what_quantize_makes():
    layer, x = nn.Linear(64, 8), np.linspace(-1, 1, 64, dtype=np.float32)
    quantized = nn.QuantizedLinear.from_linear(layer, group_size=32, bits=4)
    np.testing.assert_array_equal(quantized(x), nn.quantize(nn.Sequential(layer), bits=4, group_size=32)(x))
