"""Decides whether the text of a traced value is only shown to a person, or could decide a result.

`print(f"loss {x}")` may print a placeholder, but `TABLE[f"w{n}"]` needs the real text. Python joins the parts of an
f-string into a plain `str`, so no marker survives to tell them apart later. This follows the text forward through the
bytecode instead, as a taint analysis does. Where it loses track, it says so, and the user is warned.
"""

import enum
import inspect
import io
import sys
import warnings
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType
from typing import NoReturn, TypeGuard

from fusetrace.tracer.bytecode.callees import Callee, Scope, callee_at
from fusetrace.tracer.bytecode.instructions import ADDITIONS, CALLS, Use, bytecode_of
from fusetrace.tracer.bytecode.origins import as_written, caller_of
from fusetrace.tracer.sources import is_model_code, package_of, user_frame, user_source
from fusetrace.tracer.trace import active
from fusetrace.tracer.trees.containers import is_users

# What gives text, or a collection of texts, when it is given text.
_BUILDERS = (
    *("FORMAT_", "CONVERT_VALUE", "BUILD_STRING", "BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"),
    *("LIST_TO_TUPLE", "CALL_INTRINSIC_1"),
)
_OPERATORS = ("+", "+=", "%", "*")
_FUNCTIONS = (str, repr, ascii, format, map, list, tuple)
_PARSERS = (float, int, complex, hash, getattr, eval, open)
_METHODS = (
    *("join", "format", "format_map", "replace", "strip", "lstrip", "rstrip", "ljust", "rjust", "center", "upper"),
    *("lower", "split", "splitlines", "__str__", "__repr__", "__format__"),
)
_PACKS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_SHOWING_METHODS = ("write", "writelines", "debug", "info", "warning", "error", "exception", "critical")
_SHOWING_PACKAGES = ("logging", "warnings", "_warnings", "_py_warnings")


class Fate(enum.IntEnum):
    """What becomes of the text. Of several paths, the greatest counts."""

    SHOWN = 0  # printed, logged, raised or dropped
    RETURNED = 1  # by one function, to its caller
    UNKNOWN = 2  # stored, or passed to code that is not followed
    USED = 3  # as a key, in a comparison, as a number, or as the traced function's result


def fate_of_text(asker: FrameType) -> Fate:
    """What becomes of the text that `asker` is getting from a `__str__`, `__repr__` or `__format__`."""
    # The text is followed outwards, through each frame that returns it.
    frame: FrameType | None = asker
    has_returned = in_library = is_lost = False
    while frame is not None and active():
        module = frame.f_globals.get("__name__")
        if package_of(module) == "fusetrace" and not is_model_code(module):
            return Fate.USED if has_returned else Fate.SHOWN  # the traced function's result, or else a message of ours
        if in_library and frame.f_trace:  # a debugger is looking at this frame
            return Fate.SHOWN
        in_library = not is_users(module)
        if not (in_library and is_lost):
            code, offset = as_written(frame.f_code, frame.f_lasti)
            fate = _Flow(code, Scope.of_frame(frame), {}).from_running(bytecode_of(code).index_at(offset), has_returned)
            # Libraries such as `logging` and `pprint` do too much to follow. Then what the user does next counts.
            is_lost = in_library and fate > Fate.RETURNED
            if fate is not Fate.RETURNED and not is_lost:
                return fate
        frame, has_returned = caller_of(frame), True
    return Fate.SHOWN


def only_shown(placeholder: str, refuse: Callable[[str], NoReturn]) -> str:
    """The text of an object that stands for one of several. It is refused if a result could depend on it."""
    fate = fate_of_text(frame) if (frame := user_frame()) else Fate.SHOWN
    if fate is Fate.USED:
        refuse("using its text")
    if fate is Fate.UNKNOWN:
        warn_of_placeholder()
    return placeholder


def warn_of_placeholder() -> None:
    """For text whose fate is `UNKNOWN`, and whose value is not known either."""
    if source := user_source():
        message = (
            "the text of a traced array is only a placeholder, and it is not clear that this text is only shown. "
            "If a result depends on it, that result is wrong: return the array, and format it outside."
        )
        warnings.warn_explicit(message, UserWarning, source.file, source.line)


class _Flow:
    """Follows text through one function, and into those of the user's that it is passed to."""

    def __init__(self, code: CodeType, scope: Scope, fates: dict[tuple[CodeType, str], Fate]) -> None:
        self.code, self.bytecode, self.scope = code, bytecode_of(code), scope
        self.fates = fates  # of the variables that have been followed

    def from_running(self, index: int, has_returned: bool) -> Fate:
        """The fate of the text that a running instruction gets.

        Either it converts a traced value itself, or Python code that it called `has_returned` the text.
        """
        name = self.bytecode.instructions[index].name
        if name in CALLS:
            callee = callee_at(self.bytecode, index, self.scope)
            is_unnamed = not callee.names and self.bytecode.method_of(index) is None  # as 3.11 calls a comprehension
            if not (has_returned and (is_unnamed or _is_users_function(callee.function))):
                return self._call(index, callee, None)
        elif name in ADDITIONS:
            return self._value(self.bytecode.container_of(index))
        elif name.startswith(("UNPACK_", "STORE_")):
            return Fate.UNKNOWN
        return self._value(index)

    def _value(self, index: int | None) -> Fate:
        """The fate of the text that an instruction leaves on the stack."""
        if index is None or (use := self.bytecode.use_of(index)) is None:
            return Fate.UNKNOWN
        is_copied = self.bytecode.instructions[index + 1][:2] == ("COPY", 1)  # as in `a = b = text`
        return max(self._use(use), self._value(index + 1) if is_copied else Fate.SHOWN)

    def _use(self, use: Use) -> Fate:
        """The fate of text that is an operand of an instruction."""
        name, argument = self.bytecode.instructions[use.at][:2]
        if name in ("POP_TOP", "TO_BOOL") or name.startswith("POP_JUMP"):  # a placeholder is as true as the real text
            return Fate.SHOWN
        if name == "RAISE_VARARGS":
            return _worst(map(self._variable, self.bytecode.caught_names()))
        if name in ("RETURN_VALUE", "YIELD_VALUE"):
            return Fate.RETURNED
        if name == "STORE_FAST":
            return self._variable(str(argument))
        if name in ADDITIONS:
            return self._value(self.bytecode.container_of(use.at))
        if name in CALLS and use.operand >= 2:
            return self._call(use.at, callee_at(self.bytecode, use.at, self.scope), use)
        is_cut = name in ("BINARY_SUBSCR", "BINARY_SLICE") or (name, argument) == ("BINARY_OP", "[]")
        if name in ("COMPARE_OP", "CONTAINS_OP") or (is_cut and use.operand == 1):
            return Fate.USED
        gives_text = (
            name.startswith(_BUILDERS)
            or name in CALLS  # of its own method
            or (name in ("LOAD_ATTR", "LOAD_METHOD") and argument in (*_METHODS, "append"))
            or (name == "BINARY_OP" and argument in _OPERATORS)
            or (is_cut and use.operand == 0)
        )
        return self._value(use.at) if gives_text else Fate.UNKNOWN

    def _variable(self, name: str) -> Fate:
        """The fate of text in a local variable: the worst over all its loads, in whatever order they run."""
        if name in self.code.co_cellvars:  # an inner function may read it
            return Fate.UNKNOWN
        if (key := (self.code, name)) not in self.fates:
            self.fates[key] = Fate.SHOWN  # for `text += ...`, which leads back here
            loads = [n for n, x in enumerate(self.bytecode.instructions) if x[:2] == ("LOAD_FAST", name)]
            self.fates[key] = _worst(map(self._value, loads))
        return self.fates[key]

    def _call(self, call: int, callee: Callee, use: Use | None) -> Fate:
        """The fate of text that is an argument of a call. Without `use`, it may be any of them."""
        function, method = callee.function, self.bytecode.method_of(call)
        home = getattr(function, "__module__", None)
        if _is_users_function(function):
            fate = self._parameters(function, self._parameter_names(call, callee, function, use))
            return self._value(call) if fate is Fate.RETURNED else fate
        receiver = callee.objects[-2] if len(callee.objects) > 1 else None
        if isinstance(receiver, io.StringIO) and receiver not in (sys.stdout, sys.stderr):
            return Fate.UNKNOWN
        if function is print or method in _SHOWING_METHODS or package_of(home) in _SHOWING_PACKAGES:
            return Fate.SHOWN
        if method == "get" or any(function is f for f in _PARSERS):
            return Fate.USED
        if method in ("append", "extend"):
            return self._appended(call, callee)
        is_error = isinstance(function, type) and issubclass(function, BaseException)
        is_librarys = isinstance(function, FunctionType | classmethod | staticmethod) and not is_users(home)
        is_message = self.bytecode.instructions[call + 1].name == "RAISE_VARARGS"
        gives_text = (
            is_error or is_librarys or is_message or method in _METHODS or any(function is f for f in _FUNCTIONS)
        )
        return self._value(call) if gives_text else Fate.UNKNOWN

    def _appended(self, call: int, callee: Callee) -> Fate:
        """Text may go into a local list, or into a log that no traced code reads."""
        if len(callee.names) < 2:
            return Fate.UNKNOWN
        name, trace = callee.names[-2], active()
        load = self.bytecode.instructions[self.bytecode.callee_of(call)[-2]]
        if load.name == "LOAD_FAST" and name not in self.code.co_varnames[: self.code.co_argcount]:
            return self._variable(name)
        return Fate.SHOWN if trace and trace.root.is_log(name) else Fate.UNKNOWN

    def _parameter_names(self, call: int, callee: Callee, function: FunctionType, use: Use | None) -> Iterable[str]:
        """The parameters of `function` that may get the text."""
        code, (name, keywords) = function.__code__, self.bytecode.instructions[call][:2]
        named = code.co_argcount + code.co_kwonlyargcount
        packs = code.co_varnames[named : named + (code.co_flags & _PACKS).bit_count()]
        if use is None or name != "CALL" or not isinstance(keywords, tuple):
            return code.co_varnames[callee.is_method : named] + packs
        if (from_end := use.operands - use.operand) <= len(keywords):
            return [keywords[-from_end]] if keywords[-from_end] in code.co_varnames[:named] else packs
        position = use.operand - 2 + callee.is_method
        return [code.co_varnames[position]] if position < code.co_argcount else packs

    def _parameters(self, function: FunctionType, names: Iterable[str]) -> Fate:
        flow = _Flow(function.__code__, Scope.of_function(function), self.fates)
        return _worst(map(flow._variable, names))


def _worst(fates: Iterable[Fate]) -> Fate:
    return max(fates, default=Fate.SHOWN)


def _is_users_function(function: object) -> TypeGuard[FunctionType]:
    return isinstance(function, FunctionType) and is_users(function.__module__)
