"""The parameters and buffers of a model, by their dotted paths."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from fusetrace._parameters.paths import parameters_of
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.ir.types import Array
from fusetrace.nn._files import _formats, _seals, _shards
from fusetrace.nn._files._loading import Loading
from fusetrace.nn._module import File, Module
from fusetrace.tracer.sources import user_source


def save_weights(model: Module, path: File) -> Path:
    """See `Module.save_weights`."""
    path = _formats.destination(path, None)
    _formats.write(path, weights_of(model))
    return path


def load_weights(model: Module, path: File, strict: bool = True) -> None:
    """See `Module.load_weights`."""
    path, loading = _source(path), Loading(strict)
    arrays = _shards.read(path) if _shards.is_index(path) else _formats.read(path)
    plan_weights(loading, model, _seals.unsealed(path, arrays)[0] if _seals.is_sealed(arrays) else arrays)
    loading.finish(path, model)


def _source(path: File) -> Path:
    if isinstance(path, Mapping):
        raise InvalidTypeError("load_weights takes a path. For a dict of arrays, use model.update.", user_source())
    if _shards.is_index(Path(path)):
        return Path(path)
    try:
        return _formats.source(path, None)
    except IsADirectoryError:
        return _shards.in_folder(Path(path))


def weights_of(model: Module) -> dict[str, Array]:
    """What to write. A tied array is there once, under its first path."""
    weights: dict[str, Array] = {}
    for parameter in parameters_of(model):
        if parameter.path in weights:
            raise InvalidValueError(f"two parameters have the path {parameter.path!r}. Rename one.", user_source())
        weights[parameter.path] = _formats.storable(parameter.path, parameter.array)
    return weights


def plan_weights(loading: Loading, model: Module, arrays: Mapping[str, Array]) -> None:
    """Plan to fill the model from those of a file's arrays that are weights."""
    weights = {name: x for name, x in arrays.items() if not name.startswith(_seals.PREFIX)}
    targets = [(parameter.paths, parameter.array) for parameter in parameters_of(model)]
    loading.fill("parameter", targets, weights)
    if not loading.strict and weights and targets and all(weights.keys().isdisjoint(paths) for paths, _ in targets):
        names = f"the file has names like {next(iter(weights))!r}, and the model like {targets[0][0][0]!r}"
        warnings.warn(f"no weight is loaded: {names}", stacklevel=4)
