"""The text of a traced value may be shown as a placeholder, which never decides a result."""

import dataclasses
import functools
import io
import json
import logging
import pprint
import sys
import warnings

import numpy as np
import pytest

import fusetrace as ft

TABLE = {"w3": 30.0, "w4": 40.0, "3": 3.0, "4": 4.0}
LOG = []


def key_of(n):
    return f"w{n}"


def look_up(default, key):
    return TABLE.get(key, default)


def through_a_list(n):
    keys = []
    keys.append(f"w{n}")
    print(keys)
    return TABLE.get(keys[0], 0)


def shown_and_used(n):
    text = copy = f"w{n}"
    print(text)
    return TABLE.get(copy, 0)


def through_an_attribute(n):
    box = Box(None)
    box.content = str(n)
    return TABLE.get(box.content, 0)


def through_an_error(n):
    try:
        raise KeyError(f"w{n}")
    except KeyError as error:
        return TABLE.get(error.args[0], 0)


@dataclasses.dataclass
class Box:
    content: object


KEYS = [
    lambda n: TABLE.get(f"w{n}", 0),
    lambda n: TABLE.get(f"w{n + 1:d}", 0),
    lambda n: TABLE.get("w" + str(n), 0),
    lambda n: TABLE.get("w%s" % n, 0),  # noqa: UP031
    lambda n: TABLE.get("w{}".format(n), 0),  # noqa: UP032
    lambda n: TABLE.get(format(n), 0),
    lambda n: TABLE.get("".join(map(str, ["w", n])), 0),
    lambda n: TABLE.get("".join(str(part) for part in ["w", n]), 0),
    lambda n: TABLE.get([f"w{m}" for m in [n]][-1], 0),
    lambda n: TABLE.get(key_of(n), 0),
    lambda n: look_up(0, key=f"w{n}") + look_up(0, f"w{n}"),
    lambda n: ("3" in str([n]), "3" in repr(Box(n)), "3" in pprint.pformat(n)),
    lambda n: 1 if f"{n}" == "3" else 2,
    lambda n: float(f"{n}.5"),
    lambda n: json.loads(f"[{n}]"),
    lambda n: f"w{n}",
    through_a_list,
    shown_and_used,
]
HARD_TO_FOLLOW = [through_an_attribute, through_an_error, lambda n: len(repr(n))]
USES = [*KEYS, *HARD_TO_FOLLOW]


@pytest.mark.parametrize("use", USES)
def test_text_that_is_used_is_the_real_text(use):
    captured = None
    by_capture, by_argument = ft.jit(lambda: use(captured)), ft.jit(use)
    for captured in (np.int64(3), np.int64(4)):
        assert by_capture() == by_argument(captured) == use(captured)
    assert ft.jit(lambda x: use(x.shape[0]), shapeless=True)(np.ones(3)) == use(3)


@pytest.mark.parametrize("use", KEYS)
def test_text_that_is_used_and_depends_on_data_is_refused(use):
    with pytest.raises(ft.TracingError, match=r"(?s)text.*test_text\.py"):
        ft.jit(lambda x: use(x.argmax()))(np.arange(4.0))


@pytest.mark.parametrize("use", HARD_TO_FOLLOW)
def test_text_that_cannot_be_followed_and_depends_on_data_warns(use):
    with pytest.warns(UserWarning, match="only a placeholder") as caught:
        ft.jit(lambda x: use(x.argmax()))(np.arange(4.0))
    assert caught[0].filename == __file__


def test_the_text_of_a_selection_is_not_used_either():
    with pytest.raises(ft.TracingError, match="text"):
        ft.jit(lambda x: TABLE.get(str(x[x > 0])))(np.ones(2))
    with pytest.warns(UserWarning, match="only a placeholder"):
        ft.jit(lambda x: len(str(x[x > 0])))(np.ones(2))


def test_a_captured_integer_has_its_real_text_wherever_that_goes():
    class Table:
        def info(self, key):
            return TABLE[key]

    def f():
        print(n, file=(buffer := io.StringIO()), end="")
        return TABLE[buffer.getvalue()] + Table().info(f"w{n}")

    n = np.int64(3)
    assert ft.jit(f)() == 33


def underlined(x):
    text = f"{x}"
    for line in [*text.splitlines(), "-" * len(text)]:
        functools.partial(print, flush=True)(line)


def test_showing_text_in_a_way_that_cannot_be_followed_still_compiles(capsys):
    with pytest.warns(UserWarning, match="placeholder"):
        assert ft.jit(lambda x: underlined(x) or x.sum())(np.ones(2)) == 2
    assert "<traced" in capsys.readouterr().out


def test_a_number_that_logging_fails_to_format_is_no_refusal(capsys):
    logger = logging.Logger("alone")
    logger.addHandler(logging.StreamHandler())
    assert ft.jit(lambda x: logger.warning("loss %.3f", x.sum()) or x.sum())(np.ones(2)) == 2
    assert "Logging error" in capsys.readouterr().err


def report(label, text, verbose=True):
    if verbose:
        print(label, text.strip())


def built_up(x):
    lines = ["values:"]
    lines.append(f"{x}")
    text = "\n".join(lines)
    text += " and %s" % (x,)  # noqa: UP031
    print(text[:200])


def warned(x):
    with warnings.catch_warnings(record=True, action="always"):
        warnings.warn(f"saw {x}", stacklevel=1)
    print(x)


def logged(x):
    LOG.append(f"{x}")
    print(x)


@pytest.mark.parametrize(
    "show",
    [
        lambda x: print(x),
        lambda x: print("x:", [x], {"x": x}, Box(x), x[x > 0], end=""),
        lambda x: print(f"{x=} {x.sum():.3f} {x!s:>9}" if x.ndim else "", file=sys.stdout),
        lambda x: print("x: " + str(x), "{}".format(x), repr(x)),  # noqa: UP032
        lambda x: print(", ".join(f"{v:.2f}" for v in x), [f"{v}" for v in x], *map(str, x)),
        lambda x: print(key_of(x), key_of(x), pprint.pformat(x)),
        lambda x: sys.stdout.write(f"{x}\n"),
        lambda x: pprint.pprint(x),
        lambda x: logging.getLogger("shown").warning("%s %s", x, f"{x}"),
        lambda x: (report("x", f"{x}"), report("x", text=f"{x}")),
        built_up,
        warned,
        logged,
    ],
)
def test_text_that_is_only_shown_is_a_placeholder(show, capsys, caplog):
    weights = np.ones(2)

    @ft.jit
    def f(x):
        show(x)
        show(weights)
        return x * weights

    for value in (1.0, 2.0):
        weights[:] = value
        assert f(np.ones(2)).tolist() == [value] * 2
    assert f.cache_info().traces == 1
    assert "<traced f64" in capsys.readouterr().out + caplog.text


def test_text_may_be_raised():
    def f(x):
        raise ValueError(f"bad input {x}")

    with pytest.raises(ValueError, match=r"bad input \[1\. 1\.\]"):
        ft.jit(f)(np.ones(2))


def test_a_number_that_is_differentiated_may_be_printed():
    assert ft.grad(lambda k: (print(k), k * k)[1])(3.0) == 6
    assert ft.grad(lambda box: (print(box), box.content**2)[1])(Box(3.0)) == Box(6.0)
