"""Weights that are spread over several files, with an index as Hugging Face writes it.

model.safetensors.index.json        {"weight_map": {"head.weight": "model-00002-of-00002.safetensors", ...}}
"""

import collections
import json
from pathlib import Path, PurePath

from fusetrace.ir.types import Array
from fusetrace.nn._files import _formats
from fusetrace.nn._files._formats import unreadable


def is_index(path: Path) -> bool:
    """Whether `path` names an index, and not a file of weights."""
    return path.name.lower().endswith(".index.json") and path.is_file()


def in_folder(folder: Path) -> Path:
    """The folder's index, or if it has none, its one file of weights."""
    for pattern in ("*.safetensors.index.json", "*.index.json", "*.safetensors"):
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) == 1:
            return found[0]
        if found:
            both = f"both {found[0].name} and {found[1].name}"
            raise IsADirectoryError(f"the directory {folder} has {both}. Name an index, or one file")
    raise IsADirectoryError(f"the directory {folder} has no *.index.json and no *.safetensors")


def read(index: Path) -> dict[str, Array]:
    """The arrays that `index` lists, each from its shard."""
    arrays: dict[str, Array] = {}
    shards = _shards(index)
    for name in shards:  # all first, so that an unfinished download fails at once
        if not (index.parent / name).is_file():
            raise unreadable(index, f"its shard {name} is missing")
    for name, wanted in shards.items():
        arrays |= _formats.read(index.parent / name, wanted)
        if absent := sorted(wanted - arrays.keys()):
            raise unreadable(index, f"it lists {absent[0]!r} in {name}, which has no such array")
    return arrays


def _shards(index: Path) -> dict[str, set[str]]:
    """The names of the arrays in each shard."""
    try:
        content = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise unreadable(index, f"it is not JSON ({error})") from None
    places = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise unreadable(index, 'it is not an index of shards, whose "weight_map" gives the file of each array')
    shards: dict[str, set[str]] = collections.defaultdict(set)
    for name, shard in places.items():
        if PurePath(shard).is_absolute() or ".." in PurePath(shard).parts:
            raise unreadable(index, f"its shard {shard!r} is outside of its folder")
        shards[shard].add(name)
    return shards
