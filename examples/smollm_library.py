"""Compiles SmolLM2-135M-Instruct, its sampler and its tokenizer to one C library, and links smollm.c with it.

pip install '.[examples]'
python examples/smollm_library.py
build/smollm/smollm "Why is the sky blue?"
"""

import argparse
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import smollm
from smollm import Array, Model

import fusetrace as ft

CONTEXT = 2048  # tokens
LETTER, DIGIT, SPACE, OTHER = range(4)


class Vocabulary:
    """Byte-pair encoding in NumPy, so that C needs no tokenizer. It takes any byte outside ASCII for a letter."""

    def __init__(
        self, words: Sequence[bytes], merges: Sequence[tuple[bytes, bytes]], chat: Sequence[list[int]]
    ) -> None:
        ids = {word: n for n, word in enumerate(words)}
        self.before, self.after = map(np.array, chat)  # the tokens around a question
        self.letters, self.ends = np.frombuffer(b"".join(words), np.uint8), np.cumsum([0, *map(len, words)])
        self.of_byte = np.array([ids.get(bytes([n]), ids[b"?"]) for n in range(256)])
        self.kinds = np.array([kind_of(bytes([n])) for n in range(256)])
        # Each merge as one number for its pair, its rank and its result, sorted by the pairs.
        rows = sorted((ids[a] * len(words) + ids[b], rank, ids[a + b]) for rank, (a, b) in enumerate(merges))
        self.pairs, self.ranks, self.merged = np.array(rows).T.copy()

    def spell(self, token: np.int64) -> Array:
        """The bytes of a token."""
        return self.letters[self.ends[token] : self.ends[token + 1]]

    def ask(self, text: Array) -> Array:
        """The tokens of a chat that starts with this question. Each step merges the pair of the lowest rank."""
        ids, starts_word, count = self.of_byte[text], self.word_starts(text), text.shape[0]
        while count > 1:
            pairs = ids[: count - 1] * (len(self.ends) - 1) + ids[1:count]
            rows = np.minimum(np.searchsorted(self.pairs, pairs), len(self.pairs) - 1)
            ranks = np.where((self.pairs[rows] == pairs) & ~starts_word[1:count], self.ranks[rows], len(self.ranks))
            at = ranks.argmin()
            if ranks[at] == len(self.ranks):
                break
            ids[at] = self.merged[rows[at]]
            for array in (ids, starts_word):
                array[at + 1 : count - 1] = array[at + 2 : count]
            count -= 1
        return np.concatenate([self.before, ids[:count], self.after])

    def word_starts(self, text: Array) -> Array:
        """Where no merge may reach across. A word is a run of one kind, with the blank or the apostrophe before it."""
        kinds = self.kinds[text]
        previous, before, after = np.roll(text, 1), np.roll(kinds, 1), np.roll(kinds, -1)
        joins = ((previous == ord(" ")) & (kinds != SPACE)) | ((previous == ord("'")) & (np.roll(kinds, 2) <= DIGIT))
        leads = (kinds == SPACE) & ((after == LETTER) | (after == OTHER))
        return ((kinds != before) & ~joins) | leads | (kinds == DIGIT)


def kind_of(byte: bytes) -> int:
    """Which words a byte can be part of."""
    return (
        LETTER
        if byte.isalpha() or not byte.isascii()
        else DIGIT
        if byte.isdigit()
        else SPACE
        if byte.isspace()
        else OTHER
    )


def published() -> tuple[Model, Vocabulary]:
    """The model and its vocabulary, whose file spells each byte that is not printable as a letter from U+0100 on."""
    from huggingface_hub import hf_hub_download

    model, tokenizer = smollm.load()
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = {256 + n: byte for n, byte in enumerate(sorted(set(range(256)).difference(shown)))}

    def as_bytes(word: str) -> bytes:
        return word.translate(hidden).encode("latin-1")

    stored = json.loads(Path(hf_hub_download(smollm.MODEL, "tokenizer.json")).read_bytes())["model"]
    words = [as_bytes(word) for word in sorted(stored["vocab"], key=stored["vocab"].get)]
    merges = [(as_bytes(a), as_bytes(b)) for a, b in map(str.split, stored["merges"])]
    return model, Vocabulary(words, merges, [tokenizer.encode(part).ids for part in smollm.CHAT.split("{}")])


def build(folder: Path, model: Model, vocabulary: Vocabulary) -> Path:
    """Write the library, which holds the weights, and the C program that uses it."""
    cache, number = model.new_cache(CONTEXT), np.int64(0)
    logits = ft.Spec((len(vocabulary.ends) - 1,), np.float32)
    functions = {
        "ask": (vocabulary.ask, ft.Spec(("length",), np.uint8)),
        "prefill": (lambda ids, cache: model(ids, 0, cache), ft.Spec(("count",), np.int64), cache),
        "decode": (lambda token, position, cache: model(token[None], position, cache), number, number, cache),
        "sample": (smollm.sample, logits, 0.7, 0.9, 0.5),
        "spell": (vocabulary.spell, number),
    }
    ft.compile_library(folder / "libllm.so", functions, name="llm")
    source, program = Path(__file__).with_name("smollm.c"), folder.resolve() / "smollm"
    sizes = [f"-DCACHE={cache.size}", f"-DCONTEXT={CONTEXT}", f"-DVOCABULARY={logits.shape[0]}", f"-DSTOP={model.stop}"]
    linking = [f"-I{folder}", f"-L{folder}", "-lllm", f"-Wl,-rpath,{folder.resolve()}"]
    subprocess.run(["cc", "-O2", "-Wall", *sizes, source, "-o", program, *linking], check=True)
    return program


def main() -> None:
    """Build, and let the C program answer a question."""
    parser = argparse.ArgumentParser(description="Compile SmolLM2-135M-Instruct for C.")
    parser.add_argument("--bfloat16", action="store_true", help="keep the published weights, and not int8 ones")
    parser.add_argument("--folder", type=Path, default=Path("build/smollm"), help="where the library goes")
    options = parser.parse_args()

    model, vocabulary = published()
    program = build(options.folder, model if options.bfloat16 else model.in_int8(), vocabulary)
    print(
        f"{options.folder / 'libllm.so'} has {(options.folder / 'libllm.so').stat().st_size / 1e6:.0f} MB.\n",
        flush=True,
    )
    subprocess.run([program, "Why is the sky blue?"], check=True)


if __name__ == "__main__":
    main()
