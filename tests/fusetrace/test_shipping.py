"""Libraries with several functions and a weights file, and a language model that is shipped as one."""

import ctypes
import json
import os
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from oracle import assert_same, normal, sample

import fusetrace as ft
from fusetrace import nn
from fusetrace._cli import main
from fusetrace._export import libraries
from fusetrace.codegen.cpu import prepacking
from fusetrace.runtime.library import standalone

pytestmark = pytest.mark.needs("cc")
EXAMPLES = Path(__file__).parents[2] / "examples"
W = sample(501, 512, dtype=np.float32)
ROWS, ROW = ft.Spec(("rows", 512), np.float32), np.ones(512, np.float32)
FUNCTIONS = {"many": (lambda x: x @ W.T, ROWS), "one": (lambda x: W @ x, ROW), "pick": (lambda n: W[n], np.int64(0))}


@pytest.mark.parametrize("weights", [None, "sub/w.bin"])
def test_several_functions_share_one_copy(weights, tmp_path):
    ft.compile_library(tmp_path / "lib.so", FUNCTIONS, name="net", weights=weights)
    sizes = [(tmp_path / name).stat().st_size for name in filter(None, ["lib.so", weights])]
    assert W.nbytes < sum(sizes) < 1.2 * W.nbytes
    assert (sizes[0] < W.nbytes / 5) == bool(weights)
    header = (tmp_path / "net.h").read_text()
    assert "int net_pick(int64_t n, float *out0);" in header
    assert ("int net_load(const char *path);" in header) == bool(weights)
    net, x = ft.load_library(tmp_path / "lib.so"), sample(7, 512, dtype=np.float32)
    assert_same((net.many.call(x), net.one.call(x[0]), net.pick(np.int64(-1))), (x @ W.T, W @ x[0], (W[-1],)))
    with pytest.raises(ft.Error, match="attributes: many, one, pick"):
        net(x)


def test_each_function_reports_its_own_errors(tmp_path):
    def root(x):
        if x < 0:
            raise ArithmeticError("no root")
        return x**0.5

    ft.compile_library(
        tmp_path / "lib.so", {"pick": FUNCTIONS["pick"], "root": (root, np.float64(1)), "two": lambda: np.ones(2)}
    )
    library = ft.load_library(tmp_path / "lib.so")
    with pytest.raises(IndexError, match="out of bounds"):
        library.pick(np.int64(501))
    with pytest.raises(ArithmeticError, match="no root"):
        library.root(-1.0)
    assert library.two.call().tolist() == [1, 1]


def test_bad_weights_files_give_a_status(tmp_path):
    ft.compile_library(tmp_path / "other.so", lambda x: (W + 1) @ x, ROW, name="other", weights="other.bin")
    ft.compile_library(tmp_path / "lib.so", lambda x: W @ x, ROW, weights="good.bin")
    good, library = (tmp_path / "good.bin").read_bytes(), ctypes.CDLL(tmp_path / "lib.so")
    library.model_error.restype = ctypes.c_char_p
    flipped = lambda at: good[:at] + bytes([good[at] ^ 128]) + good[at + 1 :]
    contents = {
        "corrupt": [
            b"",
            good[:9],
            good[:64],
            good[:-1],
            good + b"\0",
            flipped(64),
            flipped(5007),
            flipped(len(good) - 1),
        ],
        "not hold": [(tmp_path / "other.bin").read_bytes(), flipped(0), flipped(40), b"text", bytes(len(good))],
    }
    os.mkfifo(tmp_path / "pipe")
    paths = [("cannot be read", x and os.fsencode(tmp_path / x)) for x in ("missing", ".", "pipe", None)]
    for message, variants in contents.items():
        for content in variants:
            (path := tmp_path / str(len(paths))).write_bytes(content)
            paths.append((message, os.fsencode(path)))
    y = np.empty(501, np.float32)
    call = lambda: library.model(*[ctypes.c_void_p(x.ctypes.data) for x in (ROW, y)])
    for message, path in paths:
        assert message in library.model_error(library.model_load(path)).decode(), path
        assert b"not been loaded" in library.model_error(call())
    assert [library.model_load(os.fsencode(tmp_path / "good.bin")) for _ in range(2)] == [0, 0]
    assert library.model_load(paths[-1][1])  # which leaves the good ones in place
    assert call() == 0
    assert_same(y, W @ ROW)


def test_python_finds_the_weights_or_says_why_not(tmp_path):
    ft.compile_library(tmp_path / "lib.so", lambda x: W @ x, ROW, weights="w.bin")
    (tmp_path / "w.bin").rename(tmp_path / "moved.bin")
    with pytest.raises(FileNotFoundError, match=r"w\.bin"):
        ft.load_library(tmp_path / "lib.so")
    with pytest.raises(ValueError, match="does not hold the weights"):
        ft.load_library(tmp_path / "lib.so", weights=tmp_path / "model.h")
    assert_same(ft.load_library(tmp_path / "lib.so", weights=tmp_path / "moved.bin")(ROW), (W @ ROW,))


def test_a_weights_file_lifts_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(standalone, "_MOST_WEIGHTS", W.nbytes // 2)
    with pytest.raises(ValueError, match="weights="):
        ft.compile_library(tmp_path / "lib.so", FUNCTIONS)
    ft.compile_library(tmp_path / "lib.so", FUNCTIONS, weights="w.bin")


def test_a_function_keeps_its_own_keyword_weights(tmp_path):
    ft.compile_library(tmp_path / "lib.so", lambda x, weights: x * weights, ROW, weights=ROW)
    assert_same(ft.load_library(tmp_path / "lib.so")(ROW, weights=ROW * 3), (ROW * 3,))


def test_a_description_of_version_2_still_loads(tmp_path, monkeypatch):
    def older(*args, describe=libraries._description):
        fields = json.loads(describe(*args)) | {"version": 2}
        return json.dumps({key: fields[key] for key in ("version", "name", "errors", "signature", "symbols")}).encode()

    monkeypatch.setattr(libraries, "_description", older)
    ft.compile_library(tmp_path / "lib.so", np.negative, ROW)
    assert_same(ft.load_library(tmp_path / "lib.so")(ROW), (-ROW,))


@pytest.mark.parametrize(
    ("functions", "options", "message"),
    [
        ({}, {}, "empty"),
        ({"error": np.ones}, {}, "cannot be called 'error'"),
        ({"a b": np.ones}, {}, "C identifier"),
        ({3: np.ones}, {}, "C identifier"),
        ({"f": (ROW, np.sin)}, {}, r"must be \(function, \*examples\)"),
        (FUNCTIONS, {"x": ROW}, "no example arguments"),
        (FUNCTIONS, {"weights": "lib.so"}, "a file of its own"),
        (FUNCTIONS, {"weights": ""}, "a file of its own"),
        (FUNCTIONS, {"weights": True}, "name of a file"),
    ],
)
def test_mistakes(functions, options, message, tmp_path):
    with pytest.raises(ft.Error, match=message):
        ft.compile_library(tmp_path / "lib.so", functions, **options)
    assert not list(tmp_path.iterdir())


def test_the_command_takes_several_files_and_traces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ft.export_function("first-half.ftfn", lambda x: W @ x, ROW)
    with ft.exporter("rows.ftfn", lambda x: W[:3, :4] + x) as export:
        export(ROW[:4]), export(1.0)
    assert main(["compile", "first-half.ftfn", "rows.ftfn", "-o", "lib.so", "--weights", "w.bin"]) == 0
    library = ft.load_library("lib.so")
    assert_same((library.first_half(ROW), library.rows_1(2.0)), ((W @ ROW,), (W[:3, :4] + 2,)))


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_weights_are_prepacked_at_their_own_width(bits, tmp_path, monkeypatch):
    packed, pack = [], prepacking.Layout.pack
    monkeypatch.setattr(prepacking.Layout, "pack", lambda layout, array: packed.append(array) or pack(layout, array))
    model = nn.Sequential(nn.Linear(512, 1001, bias=False))
    model = nn.quantize(model, bits) if bits < 16 else model.astype(bfloat16 if bits == 16 else np.float32)
    ft.compile_library(tmp_path / "lib.so", model, ROWS, weights="w.bin")
    stored = sum(x.nbytes for x in ft.tree.leaves(model.parameters()))
    assert max(x.nbytes for x in packed) == 512 * 1001 * bits // 8
    assert (tmp_path / "w.bin").stat().st_size < 1.05 * stored
    library = ft.load_library(tmp_path / "lib.so")
    for rows in (1, 7, 200):
        x = normal(rows, 512, dtype=np.float32)
        assert_same(library.call(x), model(x), atol=2e-5)


def tiny_model(smollm, vocabulary):
    shapes = {"input_layernorm": (32,), "post_attention_layernorm": (32,), "mlp.down_proj": (32, 64)}
    shapes |= {f"self_attn.{x}_proj": (32 if x in "qo" else 16, 32) for x in "qkvo"}
    shapes |= {f"mlp.{x}_proj": (64, 32) for x in ("gate", "up")}
    shapes = {f"layers.{n}.{name}": x for n in range(2) for name, x in shapes.items()}
    shapes |= {"norm": (32,), "embed_tokens": (vocabulary, 32)}
    weights = {name: (normal(*x, seed=n) / 2).astype(bfloat16) for n, (name, x) in enumerate(shapes.items())}
    return smollm.Model(weights, 2, 4, 2, 8, 1e-5, 1e4, stop=-1)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return runpy.run_path(EXAMPLES / "smollm_library.py")


@pytest.mark.parametrize("form", [lambda model: model, lambda model: model.in_int8()], ids=["bfloat16", "int8"])
def test_a_tiny_language_model_gives_numpys_text_under_jit_and_from_c(form, example, tmp_path):
    smollm, merges = example["smollm"], [(b"h", b"e"), (b"t", b"he"), (b" ", b"the"), (b"e", b" ")]
    words = [bytes([n]) for n in range(32, 127)] + [a + b for a, b in merges]
    vocabulary, model = example["Vocabulary"](words, merges, [[3], [4, 5]]), form(tiny_model(smollm, len(words)))
    prompt = vocabulary.ask(np.frombuffer(b"the the 12", np.uint8))
    assert [words[n] for n in prompt[1:-2]] == [b"the", b" the", b" ", b"1", b"2"]

    compiled, cache = ft.jit(model), model.new_cache(len(prompt) + 29)
    wanted, got = (list(smollm.generate(step, cache, prompt, np.argmax)) for step in (model.in_float32(), compiled))
    assert (got, compiled.cache_info().traces) == (wanted, 2)
    assert len(set(wanted)) > 5
    program = example["build"](tmp_path, model, vocabulary)
    text = subprocess.run([program, "the the 12", "30", "0"], check=True, capture_output=True).stdout
    assert text == b"".join(words[n] for n in wanted)


def test_sampling_keeps_to_the_top_k_and_the_top_p(example):
    smollm, logits = example["smollm"], np.zeros(5000, np.float32)
    logits[[7, 4000, 99]] = np.log([500, 300, 163])  # and 37 more of the top 40 have 1 each
    draw = ft.jit(smollm.sample)
    for top_p, counts in [(0.4, {7: 1000}), (0.7, {7: 625, 4000: 375}), (1.0, {7: 500, 4000: 300, 99: 163})]:
        tokens = [int(draw(logits, 1.0, top_p, (n + 0.5) / 1000)) for n in range(1000)]
        assert {token: tokens.count(token) for token in counts} == counts
    assert len(set(tokens)) == smollm.TOP_K
