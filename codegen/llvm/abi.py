"""How a compiled program is called, and how it calls its kernels.

    status = program(context, frame)
    status = kernel(frame, arguments, task, scratch)

The frame is an array of words: the slots below, then a pointer for each input, output and constant,
then the sizes that vary, then spare words that the program fills: its blocks, and the sizes that it works out.
A straight run of launches is a table, which the runtime's `RUN_TABLE` walks. Its rows hold the
words below, then the arguments. An argument is two words, a slot and an offset, and means their sum.
"""

from enum import IntEnum

from fusetrace.ir.exceptions import MOST_DETAILS

PROGRAM = "fusetrace_program"
RUN_TABLE = "fusetrace_run_table"  # (context, frame, kernels, table, rows) -> status
FOREIGN_TABLE = "fusetrace_foreign"  # a word for each call of foreign code
TIMES = "fusetrace_times"  # of a timed program: for each launch, its nanoseconds and how often it ran
EXTERN = "extern."  # starts the name of a symbol that NumPy or SciPy provides
POLL_COST = 2**29  # the work between two calls of the context's poll function


class Slot(IntEnum):
    """The first words of a frame."""

    ZERO = 0  # so that an argument can be a plain number
    ARENA = 1
    CONTEXT = 2  # for a kernel that `needs_context`; the program sets it
    FAILURE = 3  # 1 + the first task that has failed, or -1 while one reports; the program sets it to 0
    DETAIL = 4  # the first of the words that a failed check reports
    FIRST_BUFFER = DETAIL + MOST_DETAILS


class Context(IntEnum):
    """What a caller gives a program."""

    THREADS = 0
    SCRATCH = 1  # SCRATCH_BYTES for each thread
    SCRATCH_BYTES = 2
    BUDGET = 3  # the work left until the next poll
    POLL = 4  # null, or a function of the context that returns a status
    CALLER = 5  # for the poll function's own use
    POLL_TASK = 6  # the pool's function of the context and a task, whose status says whether that is to go on
    SIZE = 7


class Row(IntEnum):
    """The first words of a row of the launch table."""

    LENGTH = 0
    KERNEL = 1
    TASK_COST = 2
    TASKS = 3  # an argument
    ARGUMENTS = 5


class Status(IntEnum):
    """What a program returns. Check number `n` fails with `FIRST_CHECK + n`."""

    OK = 0
    INTERRUPTED = 1  # a Python exception is set, by a signal's handler or by foreign code
    NO_MEMORY = 2
    BAD_SIZE = 3
    BAD_CPU = 4  # this and the rest come only from a standalone library
    NO_ROOM = 5
    NO_WEIGHTS = 6
    UNREADABLE_WEIGHTS = 7
    FOREIGN_WEIGHTS = 8
    DAMAGED_WEIGHTS = 9
    FIRST_CHECK = 16
