"""What the traces of one function pass on to its later ones."""

from dataclasses import dataclass, field

from fusetrace.tracer.capture.numbers import History
from fusetrace.tracer.trace import Snapshot


@dataclass
class Lessons:
    """Objects go by their paths from the arguments or the globals, such as `model.layers[0]`."""

    is_for_calls: bool = False  # whether the traces are run by `jit`, behind their guards
    numbers: History = field(default_factory=History)
    # The globals that led to numbers, with their modules. Reading them first shows whether a number has changed.
    numbered: dict[tuple[int, str], dict[str, object]] = field(default_factory=dict)
    opened: set[str] = field(default_factory=set)  # the large containers that are needed whole
    opens_all: bool = False  # whether every large container is taken to be so
    copied: set[str] = field(default_factory=set)  # the containers that changed during a trace, by whichever thread
    no_logs: set[str] = field(default_factory=set)  # names that seemed only added to, until later code read them
    warned: set[Snapshot] = field(default_factory=set)

    def is_opened(self, path: str) -> bool:
        """Whether the container at `path` is needed whole, or lies within one that is."""
        return self.opens_all or any(path == x or path.startswith((f"{x}.", f"{x}[")) for x in self.opened)
