"""The walk over Python objects: all that some code can reach, short of running it.

- A container or an instance leads to its entries, and then to its class.
- A function leads to its closure and defaults and, if it is the user's, to its globals.
- A class of the user's leads to its attributes, and then to its bases and its metaclass.
- A module of the user's leads to its globals.

What happens at each object is up to a subclass: `Captures` guards it and may replace it, and `reach` only looks.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from types import FunctionType
from typing import Generic, TypeGuard, TypeVar

from fusetrace.tracer.bytecode.names import Names, names_in
from fusetrace.tracer.capture.callables import CLASSES, MODULES
from fusetrace.tracer.trees.containers import DICTS, INSTANCES, LISTS, TUPLES, Kind, Registered, is_users

Node = TypeVar("Node")  # an object, with whatever a subclass keeps about it


class Walk(ABC, Generic[Node]):
    """A subclass's `visit` calls `expand` once for each object that has a `Kind`."""

    def __init__(self) -> None:
        self.attributes: set[str] = set()  # those that the code met so far may read, of any object

    def expand(self, node: Node, obj: object, kind: Kind) -> None:
        """Go on to all that `obj`, which is the object of `node`, leads to."""
        if kind is CLASSES or kind is MODULES:
            self.follow_attributes(node, kind)
            if isinstance(obj, type):
                for base in (*obj.__bases__, type(obj)):
                    self.follow_class(base)
            return
        # The loop is here and not in a subclass, so that a level of nesting takes only two of Python's frames.
        for key, entry in self.entries(node, kind):
            self.link(node, key, self.visit(entry))
        if type(obj) is FunctionType:
            if is_users_function(obj):
                names = names_in(obj.__code__)
                self.attributes |= names.attributes
                self.follow_globals(node, obj, names)
        elif self.leads_to_class(kind):
            self.follow_class(type(obj))

    def leads_to_class(self, kind: Kind) -> bool:
        """Whether the methods of such an object count. Any of these containers may be of a subclass of the user's."""
        return kind in (TUPLES, LISTS, DICTS, INSTANCES) or isinstance(kind, Registered)

    @abstractmethod
    def visit(self, node: Node) -> Node:
        """Arrive at an object. Returns its node, which is an earlier one if the object was met before."""

    @abstractmethod
    def entries(self, node: Node, kind: Kind) -> Iterable[tuple[Hashable, Node]]:
        """The entries to visit, each with its key."""

    @abstractmethod
    def link(self, holder: Node, key: Hashable, entry: Node) -> None:
        """Be told of an entry, once it has been visited."""

    @abstractmethod
    def follow_attributes(self, node: Node, kind: Kind) -> None:
        """Visit the attributes of a class or a module, now or later, and at least those in `attributes`."""

    @abstractmethod
    def follow_globals(self, node: Node, function: FunctionType, names: Names) -> None:
        """Visit the globals of a function of the user's, now or later, and at least those that it names."""

    @abstractmethod
    def follow_class(self, cls: type) -> None:
        """Visit a class that no code names: that of an instance, or a base."""


def is_users_function(obj: object) -> TypeGuard[FunctionType]:
    """Whether `obj` is a function with the user's code. Its `__module__` would not tell, since decorators copy that."""
    return type(obj) is FunctionType and is_users(obj.__globals__.get("__name__"))
