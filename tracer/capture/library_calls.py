"""Watches the calls that the traced code makes into libraries, for results that may be different in a later call.

| The call | Is |
|---|---|
| a lookup, such as `os.getenv(name)` or a mapping's `get` | made again by each call's guards |
| one that makes or draws from a generator of random numbers | left to `generators.py` |
| a method of an opaque object, or a function that reads the outside world | a mutable snapshot |
| another library's function that takes no arguments, is a getter, or returns what it keeps | the same |
| any other of another library's, on values that are not traced | a constant snapshot |
| any other of Python's, NumPy's or SciPy's | taken to depend on its arguments alone |
"""

import contextvars
import enum
import functools
import importlib
import inspect
import operator
import os
import re
import sys
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Literal, TypeAlias, TypeVar

from fusetrace.tracer.array import Tracer
from fusetrace.tracer.bytecode.instructions import bytecode_of
from fusetrace.tracer.capture.generators import Generators, is_generator
from fusetrace.tracer.capture.opaque import STATELESS, Opaque, Opaques, is_third_party
from fusetrace.tracer.capture.originals import as_key, has_stand_ins, key_text, stand_ins_in, with_plain_numbers
from fusetrace.tracer.capture.snapshots import is_output
from fusetrace.tracer.capture.walk import is_users_function
from fusetrace.tracer.numpy import creation
from fusetrace.tracer.sources import package_of, user_frame, user_source
from fusetrace.tracer.trace import Snapshot
from fusetrace.tracer.trees.containers import DICTS, is_users
from fusetrace.tracer.trees.statics import ATOMS

T = TypeVar("T")
Function: TypeAlias = Callable[..., object]

ONLY_PASSES_CALLS_ON = True  # which `refusals/libraries.py` looks for
_METHODS = (MethodType, BuiltinFunctionType, MethodWrapperType)
_OF_GLOBAL_GENERATOR = ("seed", "ranf", "sample")  # the functions of `np.random` that are not its bound methods
# By package and name, the functions of Python and of the array libraries that read the world outside the program.
_WORLD = re.compile(
    r"(time|os|posix|genericpath|glob|uuid|secrets|socket|subprocess|getpass|urllib|shelve|_?sqlite3)\.(?!fspath)\w+"
    r"|_?io\.open|builtins\.input|posixpath\.(expand\w+|abspath)|datetime\.(now|utcnow|today)|_?decimal\.getcontext"
    r"|pathlib\.(read_\w+|open|exists|is_file|is_dir|stat|iterdir|r?glob|cwd)"
    r"|numpy\.(load|loadtxt|genfromtxt|fromfile|memmap)|scipy\.(loadmat|mmread|load_npz)|pandas\.read_\w+"
)
# And those that make a generator, which takes entropy from the system unless it is given a seed.
_SEEDED = re.compile(r"numpy\.(SeedSequence|PCG64\w*|MT19937|Philox|SFC64)|random\.\w*Random")


def with_sharing(make: Callable[[], T]) -> tuple[T, bool]:
    """What `make` gives, and whether something else refers to it, which a new object would not."""
    result, new = make(), object()
    is_shared = sys.getrefcount(result) > sys.getrefcount(new)
    return result, is_shared


class LibraryCalls:
    """Wraps the library functions that one traced call uses.

    `_watch_for` picks a watcher, such as `_of_world`, which gets the function and then the arguments of each call.
    """

    def __init__(self, opaques: Opaques, generators: Generators, import_module: Function) -> None:
        self.opaques, self.generators, self.import_module = opaques, generators, import_module
        self.captures = opaques.captures
        self.has_given_numbers = False  # to an object that may have acted on them, which is not to happen twice

    def watched(self, function: T, runs: Function | None = None) -> T | Function:
        """What to call for `function`, whose work is done by `runs`. Most need no watching, and stay as they are."""
        chosen = function if runs is None else runs
        return functools.partial(watch, chosen) if (watch := self._watch_for(function)) else chosen

    def is_watched(self, function: object) -> bool:
        """Whether `watched` would give something else."""
        return self._watch_for(function) is not None

    def _watch_for(self, function: object) -> Function | None:
        kind = type(function)
        if opaque := self.opaques.by_id.get(id(function)):
            is_object = callable(function) and not (isinstance(function, type) or is_users_function(kind.__call__))
            return functools.partial(self._of_opaque, opaque, "") if is_object else None
        if not (kind in (FunctionType, type, *_METHODS) or inspect.isroutine(function)):
            return None
        owner = getattr(function, "__self__", None) if issubclass(kind, _METHODS) else None
        if isinstance(owner, Tracer) or (isinstance(function, MethodType) and is_users_function(function.__func__)):
            return None
        package, name = _package_and_name(function)
        if getattr(function, "__module__", None) == creation.__name__:
            package = "numpy"
        if name == "rvs":
            return self.generators.sample
        if is_generator(owner) or (package == "numpy" and name in _OF_GLOBAL_GENERATOR):
            return functools.partial(self.generators.draw, function)
        if package == "numpy" and name in ("default_rng", "Generator", "RandomState"):
            return self.generators.make
        if function is os.getenv or function is importlib.import_module:
            return self._getenv if function is os.getenv else lambda _, *args, **kw: self.import_module(*args, **kw)
        if impurity := _impurity(package, name):
            return functools.partial(self._of_world if impurity == "world" else self._of_seeded, f"{package}.{name}()")
        if (opaque := self.opaques.by_id.get(id(owner))) and not isinstance(owner, ModuleType | type):
            is_stateless = package_of(type(owner).__module__) in STATELESS
            return None if is_stateless else functools.partial(self._of_opaque, opaque, name)
        is_free = kind is not type and (owner is None or isinstance(owner, ModuleType | type))
        is_progress_bar = package == "tqdm"  # which a loop must recognize, to be rolled
        if is_free and is_third_party(package) and not is_users(package) and not is_progress_bar:
            return functools.partial(self._of_function, f"{package}.{name}()")
        return None

    def _note(self, origin: str, kind: Literal["constant", "mutable", "random", "kept"]) -> None:
        self.captures.inputs.trace.findings.snapshots[Snapshot(user_source(), origin, kind)] = None

    def _getenv(self, _: Function, key: object, default: object = None) -> object:
        self.opaques.add(self.captures.guards.root(os.environ, "os.environ"))
        return self._get(self.opaques.by_id[id(os.environ)], key, default)

    def _get(self, opaque: Opaque, *args: object) -> object:
        """`get`, whose last argument may be a default. That need not be plain, and is no part of the read."""
        keys = 0 if isinstance(opaque.place.obj, contextvars.ContextVar) else 1
        key = [as_key(x, self.captures) for x in args[:keys]]
        opaque.read.add("get")
        if key and (DICTS, key[0]) in opaque.assigned:
            return opaque.assigned[DICTS, key[0]]
        read = operator.methodcaller("get", *key, *[_Default.MISSING for _ in args[keys:]])
        value = self.opaques.follow(opaque.place, read, f"{opaque.place.path}.get{key_text(tuple(key))}")
        return args[-1] if value is _Default.MISSING else value

    def _of_seeded(self, origin: str, function: Function, /, *args: object, **kwargs: object) -> object:
        if all(x is None for x in (*args, *kwargs.values())):
            self._note(origin, "random")
        return function(*args, **kwargs)

    def _of_world(self, origin: str, function: Function, /, *args: object, **kwargs: object) -> object:
        result = function(*args, **kwargs)
        if result is not None and not is_output(result) and _is_result_used():
            self._note(origin, "mutable")
        return result

    def _of_opaque(self, opaque: Opaque, name: str, function: Function, /, *args: object, **kwargs: object) -> object:
        obj, origin = opaque.place.obj, f"{opaque.place.path}{name and '.'}{name}()"
        opaque.read.add(name)
        if isinstance(obj, contextvars.ContextVar) and (name != "get" or opaque.open_sets):
            opaque.open_sets += {"set": 1, "reset": -1}.get(name, 0)  # meanwhile, `get` gives the function's own value
            return function(*args, **kwargs)
        if name == "get" and isinstance(obj, Mapping | contextvars.ContextVar) and not kwargs:
            return self._get(opaque, *args)
        is_used = _is_result_used()
        if self.captures.inputs.trace.settings.changing and not is_used:  # a progress bar, say, must get real numbers
            self.has_given_numbers = True
            args, kwargs = tuple(map(with_plain_numbers, args)), {n: with_plain_numbers(x) for n, x in kwargs.items()}
        given = (*args, *kwargs.values())
        traced = [x for x in given if any(isinstance(y, Tracer) for y in stand_ins_in(x, self.captures))]
        references = list(map(sys.getrefcount, traced))
        result = function(*args, **kwargs)
        if result is None or not is_used:
            if list(map(sys.getrefcount, traced)) > references:
                self._note(origin, "kept")
        elif result is not obj and not hasattr(type(result), "__enter__"):
            self._note(origin, "mutable")
        return result

    def _of_function(self, origin: str, function: Function, /, *args: object, **kwargs: object) -> object:
        result, is_shared = with_sharing(lambda: function(*args, **kwargs))
        is_data = not (result is None or callable(result) or hasattr(type(result), "__enter__"))
        if is_data and not has_stand_ins((args, kwargs, result), self.captures) and _is_result_used():
            given = (*args, *kwargs.values())
            is_kept = is_shared and type(result) not in ATOMS and not any(result is x for x in given)
            is_mutable = is_kept and type(result).__hash__ in (None, object.__hash__)
            has_state = ".get" in origin or any(id(x) in self.opaques.by_id and not callable(x) for x in given)
            self._note(origin, "mutable" if is_mutable or has_state or not given else "constant")
        return result


class _Default(enum.Enum):
    MISSING = enum.auto()  # which no table holds, and which a guard can compare


def _package_and_name(function: object) -> tuple[str, str]:
    """Where a function or a class comes from. A method that is written in C has only its owner to tell that."""
    owner = getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or (owner if isinstance(owner, type) else type(owner)).__module__
    return package_of(module), getattr(function, "__name__", "")


@functools.cache
def _impurity(package: str, name: str) -> Literal["world", "seeded"] | None:
    """Which of `_WORLD` and `_SEEDED` lists a function, if either does."""
    if _WORLD.fullmatch(f"{package}.{name}"):
        return "world"
    return "seeded" if _SEEDED.fullmatch(f"{package}.{name}") else None


def _is_result_used() -> bool:
    """Whether the call that the user's code is making is more than a statement by itself."""
    frame = user_frame()
    if frame is None:
        return True
    index = (bytecode := bytecode_of(frame.f_code)).index_at(frame.f_lasti)
    return [x.name for x in bytecode.instructions[index + 1 : index + 2]] != ["POP_TOP"]
