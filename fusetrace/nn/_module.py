"""The base of all models."""

import abc
import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np

from fusetrace._migration_hints import MODULE_HINTS
from fusetrace._parameters import paths as _paths
from fusetrace._parameters.paths import Matcher, Parameter, parameters_of
from fusetrace._parameters.state import live, made_here
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError, MissingKeyError
from fusetrace.ir.types import as_dtype, is_float, is_supported
from fusetrace.nn._declarations import Declaration, Option, State, declared
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.refusals.advice import did_you_mean, missing_attribute
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trees.structure import flatten

if TYPE_CHECKING:
    from fusetrace.nn._training import Trainer
    from fusetrace.optim import MultiOptimizer, Optimizer

File = str | os.PathLike[str]


class _Completing(abc.ABCMeta):
    """Makes what a class declares, whether or not its own `__init__` calls ours."""

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        module = super().__call__(*args, **kwargs)
        for name in _declarations(cls):
            getattr(module, name)
        return module


def _declarations(cls: type) -> dict[str, Declaration]:
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    return {name: member for name, member in members.items() if isinstance(member, Declaration)}


class Module(metaclass=_Completing):
    """A tree of arrays that computes. Declare its parts, or assign layers and arrays in a plain `__init__`.

    >>> from fusetrace import nn
    >>> class Net(nn.Module):
    ...     classes = nn.option()
    ...     head = nn.param(lambda self: (8, self.classes))
    ...     seen = nn.buffer((), dtype=np.int64)
    ...
    ...     def __call__(self, x):
    ...         self.seen += len(x)
    ...         return x @ self.head
    >>> Net(classes=3).parameter_paths()
    ['head', 'seen']

    Every array in a public attribute is a parameter, in lists and dicts too, and is updated in place.
    """

    _holds_arrays = True
    _ties_arrays = True  # an array or a submodule that it holds twice is one
    training: bool
    _frozen: tuple[str, ...]  # by their paths from here, for the arrays that no submodule holds
    _buffers: tuple[str, ...]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, value in list(vars(cls).items()):
            if not name.startswith("_") and (new := declared(name, value)) is not value:
                setattr(cls, name, new)

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        module = made_here(super().__new__(cls))
        vars(module).update(training=True, _frozen=(), _buffers=())
        return module

    def __init__(self, /, *args: Any, **options: Any) -> None:
        name, known = type(self).__name__, [n for n, x in _declarations(type(self)).items() if isinstance(x, Option)]
        takes = f"Its options are {', '.join(known)}." if known else "It has no options."
        if args:
            raise InvalidTypeError(f"{name} takes its options by keyword. {takes}", user_source())
        if unknown := [key for key in options if key not in known]:
            raise InvalidTypeError(f"{name} has no option {', '.join(map(repr, unknown))}. {takes}", user_source())
        vars(self).update(options)

    def __getattribute__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self if name.startswith("__") else live(self), name)
        except AttributeError:
            if hasattr(type(self), name):  # the fault is inside a property or a declaration
                raise
            raise missing_attribute(f"{type(self).__name__!r} object", name, MODULE_HINTS) from None

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(live(self)).get(name)
        if isinstance(old, np.ndarray) and not old.ndim and isinstance(value, int | float | np.number | np.bool_):
            # Arithmetic on a 0-d array gives a scalar, which would no longer be trained or saved.
            value = np.array(value, None if isinstance(value, np.generic) else np.result_type(old.dtype, value))
        object.__setattr__(live(self), name, self._made(name, value))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """What the module computes. A subclass defines this."""
        advice = "Rename its `forward` method." if hasattr(self, "forward") else "Give it one."
        raise InvalidTypeError(f"{type(self).__name__} has no __call__ method. {advice}", user_source())

    def __repr__(self) -> str:
        parts = [f"{name}={_brief(x)}" for name, x in vars(self).items() if name != "training" and name[0] != "_"]
        if len(self.named_modules()) == 1:
            return f"{type(self).__name__}({', '.join(parts)})"
        return "\n  ".join([f"{type(self).__name__}(", *[part.replace("\n", "\n  ") + "," for part in parts]]) + "\n)"

    def register_buffer(self, name: str, array: Any) -> None:
        """Hold an array that is saved and never trained."""
        self._buffers = _toggled(self._buffers, name, True)
        setattr(self, name, array if array is None else np.asarray(array))

    def parameters(self) -> dict[str, Any]:
        """The arrays themselves, buffers included, as nested dicts. A tied one is there once."""
        return _paths.nested(parameters_of(self))

    def trainable_parameters(self) -> dict[str, Any]:
        """As `parameters`, without those that are frozen or are buffers."""
        return _paths.nested(p for p in parameters_of(self) if p.is_trainable)

    def update(self, tree: Any, strict: bool = True) -> Self:
        """Copy values into the parameters at the same paths. Nothing changes unless all of them fit.

        `tree` may leave parameters out. With `strict`, a path that the module lacks is an error.
        """
        arrays = {path: p.array for p in parameters_of(self) for path in p.paths}
        given = {path: np.asarray(x).copy() for path, x in _paths.by_path(tree).items() if strict or path in arrays}
        faults = [fault for path, x in given.items() if (fault := _misfit(path, x, arrays))]
        if faults := faults or _disagreements(given, arrays):
            raise InvalidValueError(f"cannot update {type(self).__name__}: {'; '.join(faults)}", user_source())
        for path, x in given.items():
            arrays[path][...] = x
        return self

    def named_modules(self) -> list[tuple[str, "Module"]]:
        """This module, under the path "", and each submodule once."""
        found: dict[int, tuple[str, Module]] = {}
        for place in _paths.places(self):
            if _paths.is_module(place.value):
                found.setdefault(id(place.value), (place.path, place.value))
        return list(found.values())

    def parameter_paths(self, matcher: Matcher | None = None) -> list[str]:
        """The sorted paths of the parameters and buffers, or of those that match."""
        return sorted(p.path for p in self._matching(matcher, strict=False))

    def parameter_count(self) -> int:
        """The elements of all parameters and buffers."""
        return sum(math.prod(p.array.shape) for p in parameters_of(self))

    def trainable_parameter_count(self) -> int:
        """The elements that training changes."""
        return sum(math.prod(p.array.shape) for p in parameters_of(self) if p.is_trainable)

    @overload
    def summary(self, format: Literal["dict"] = "dict") -> dict[str, Any]: ...
    @overload
    def summary(self, format: Literal["text"]) -> str: ...
    def summary(self, format: str = "dict") -> dict[str, Any] | str:
        """The class, the counts and the paths, as a dict or as "text"."""
        total, trainable = self.parameter_count(), self.trainable_parameter_count()
        facts = {"model_class": type(self).__name__, "total_parameters": total, "trainable_parameters": trainable}
        facts["frozen_parameters"] = total - trainable
        if format == "dict":
            return {**facts, "parameter_paths": self.parameter_paths()}
        if format != "text":
            raise InvalidValueError(f"the format of a summary is 'dict' or 'text', not {format!r}", user_source())
        rows = sorted(parameters_of(self), key=lambda p: p.path)
        width = max((len(p.path) for p in rows), default=0)
        table = [f"  {p.path:<{width}}  {_brief(p.array)}{'' if p.is_trainable else ', frozen'}" for p in rows]
        return "\n".join([*[f"{name}: {fact}" for name, fact in facts.items()], "parameter_paths:", *table])

    def astype(self, dtype: Any) -> Self:
        """Replace every float array by one of another float dtype."""
        dtype = as_dtype(dtype)
        if not (is_supported(dtype) and is_float(dtype)):
            message = f"a model is float16, bfloat16, float32 or float64, not {dtype}"
            raise InvalidTypeError(message, user_source())
        floats = [p.array for p in parameters_of(self) if is_float(p.array.dtype) and p.array.dtype != dtype]
        _paths.replace_arrays(live(self), {id(x): x.astype(dtype) for x in floats})
        return self

    def freeze(self) -> Self:
        """Keep every parameter out of training."""
        return self._set_frozen(parameters_of(self), True)

    def unfreeze(self) -> Self:
        """Let every parameter be trained. Buffers never are."""
        return self._set_frozen(parameters_of(self), False)

    def freeze_paths(self, matcher: Matcher, strict: bool = False) -> Self:
        """Freeze by an exact path, a list of paths, a compiled regex that is searched for, or a predicate.

        With `strict`, a matcher or a listed path that matches nothing raises `KeyError`.
        """
        return self._set_frozen(self._matching(matcher, strict), True)

    def unfreeze_paths(self, matcher: Matcher, strict: bool = False) -> Self:
        """The reverse of `freeze_paths`."""
        return self._set_frozen(self._matching(matcher, strict), False)

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in every submodule."""
        if isinstance(mode, str):
            raise InvalidTypeError(f"train takes True or False, not {mode!r}", user_source())
        for module in _paths.modules_below(self):
            module.training = bool(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`: no dropout, and batch statistics that stay as they are."""
        return self.train(False)

    def train_mode(self) -> contextlib.AbstractContextManager[Self]:
        """`train()` for a `with` block, after which each submodule has its own mode back."""
        return self._mode(True)

    def eval_mode(self) -> contextlib.AbstractContextManager[Self]:
        """`eval()` for a `with` block, after which each submodule has its own mode back."""
        return self._mode(False)

    def save_weights(self, path: File) -> Path:
        """Write the parameters and buffers as safetensors, or as npz if the path says so. Returns the path."""
        from fusetrace.nn._files import save_weights

        return save_weights(self, path)

    def load_weights(self, path: File, strict: bool = True) -> Self:
        """Read what `save_weights` or PyTorch wrote. With `strict`, the names must be exactly this module's.

        `path` may also be a Hugging Face index of shards, or a folder that holds one.
        Everything is checked first, so a failure changes nothing.
        """
        from fusetrace.nn._files import load_weights

        load_weights(self, path, strict)
        return self

    def save_checkpoint(
        self,
        path: File,
        optimizer: "Optimizer | None" = None,
        metadata: Mapping[str, Any] | None = None,
        format: str | None = None,
    ) -> Path:
        """Write the weights, the optimizer, the random state and JSON `metadata` to one file. Returns its path."""
        from fusetrace.nn._files import save_checkpoint

        return save_checkpoint(self, path, optimizer, metadata, format)

    def load_checkpoint(
        self, path: File, optimizer: "Optimizer | None" = None, strict: bool = True, format: str | None = None
    ) -> dict[str, Any]:
        """Restore what `save_checkpoint` wrote, or on failure nothing. The result has its "metadata"."""
        from fusetrace.nn._files import load_checkpoint

        return load_checkpoint(self, path, optimizer, strict, format)

    def optimizer_groups(self, *groups: "tuple[Matcher | None, Optimizer]") -> "MultiOptimizer":
        """One optimizer from `(matcher, optimizer)` pairs. The first match wins, and the last group takes the rest."""
        from fusetrace.optim._groups import from_groups

        return from_groups(self, groups)

    def train_step(
        self,
        optimizer: "Optimizer",
        loss: Callable[..., Any],
        clip_grad_norm: float | None = None,
        compile: bool = True,
    ) -> Callable[..., Any]:
        """A function of a batch that takes one step on `loss(model, *batch)`, and returns that loss."""
        from fusetrace.nn._training import train_step

        return train_step(self, optimizer, loss, clip_grad_norm, compile)

    def trainer(self, optimizer: "Optimizer", loss: Callable[..., Any], *args: Any, **kwargs: Any) -> "Trainer":
        """`nn.Trainer(self, optimizer, loss, ...)`."""
        from fusetrace.nn._training import Trainer

        return Trainer(self, optimizer, loss, *args, **kwargs)

    def _made(self, name: str, value: Any) -> Any:
        """`value`, with each declaration in it, in lists and dicts too, replaced by what it makes."""
        if isinstance(value, State):
            self._buffers = _toggled(self._buffers, name, value.is_buffer)
        if isinstance(value, Declaration):
            return value.make(self, name)
        if type(value) not in (list, tuple, dict):
            return value
        entries = _paths.contents(value)[1]
        made = {key: self._made(f"{name}.{key}", x) for key, x in entries.items()}
        if all(made[key] is x for key, x in entries.items()):
            return value
        return made if type(value) is dict else type(value)(made.values())

    def _frozen_leaves(self) -> list[Any]:
        """The arrays that derivatives treat as constants."""
        trainable = {id(p.array) for p in parameters_of(self) if p.is_trainable}
        return [leaf for leaf in flatten(self)[0] if id(leaf) not in trainable]

    def _matching(self, matcher: Matcher | None, strict: bool) -> list[Parameter]:
        listed = None
        if isinstance(matcher, Iterable):
            listed = [matcher] if isinstance(matcher, str) else list(matcher)
        matches, parameters = _paths.predicate(listed if listed is not None else matcher), parameters_of(self)
        found = [p for p in parameters if any(map(matches, p.paths))]
        paths = [path for p in parameters for path in p.paths]
        unknown = [path for path in listed or () if path not in paths]
        if strict and (unknown or not found):
            hint = did_you_mean(unknown[0], paths) if unknown else ""
            message = f"no parameter of {type(self).__name__} matches {unknown[0] if unknown else matcher!r}{hint}"
            raise MissingKeyError(message, user_source())
        return found

    def _set_frozen(self, parameters: Iterable[Parameter], is_frozen: bool) -> Self:
        for place in (place for p in parameters for place in p.places):
            place.owner._frozen = _toggled(place.owner._frozen, place.name, is_frozen)
        return self

    @contextlib.contextmanager
    def _mode(self, training: bool) -> Iterator[Self]:
        before = [(module, module.training) for module in _paths.modules_below(self)]
        try:
            yield self.train(training)
        finally:
            for module, mode in before:
                module.training = mode


def _toggled(names: tuple[str, ...], name: str, is_in: bool) -> tuple[str, ...]:
    return tuple(sorted({*names, name} if is_in else {*names} - {name}))


def overflows(value: Any, dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is too small for some element. That is not known of a traced value."""
    if isinstance(value, Tracer) or np.can_cast(value.dtype, dtype):
        return False
    with np.errstate(all="ignore"):
        cast = value.astype(dtype)
        return bool((cast != value if dtype.kind in "iu" else np.isinf(cast) & ~np.isinf(value)).any())


def _disagreements(given: Mapping[str, Any], arrays: Mapping[str, Any]) -> list[str]:
    """A fault for each tied array that is given two values."""
    firsts: dict[int, str] = {}
    known = [path for path, x in given.items() if not isinstance(x, Tracer)]
    pairs = [(firsts.setdefault(id(arrays[path]), path), path) for path in known]
    differing = [(a, b) for a, b in pairs if a != b and not np.array_equal(given[a], given[b], equal_nan=True)]
    return [f"{a!r} and {b!r} are tied, but their values differ" for a, b in differing]


def _misfit(path: str, value: Any, arrays: Mapping[str, Any]) -> str:
    """Why `value` cannot be copied into the array at `path`, or ""."""
    if path not in arrays:
        return f"it has no parameter {path!r}{did_you_mean(path, arrays)}"
    array = arrays[path]
    if value.shape != array.shape:
        return f"{path!r} has the shape {array.shape}, not {value.shape}"
    if not np.can_cast(value.dtype, array.dtype, "same_kind"):
        return f"{path!r} is {array.dtype}, and cannot take {value.dtype}"
    if overflows(value, array.dtype):
        return f"{path!r} is {array.dtype}, which is too small for its values"
    return f"{path!r} is read-only" if type(array) is np.ndarray and not array.flags.writeable else ""


def _brief(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else repr(value)
