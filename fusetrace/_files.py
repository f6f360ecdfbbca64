"""Writes files so that a reader finds the old contents or the new, and never a part."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary sibling of `path` to write to, which takes its place if the block succeeds.

    Missing folders are created, and a link at `path` is followed. After a failure the old file is whole.
    A device or a pipe has no contents to keep and must not be replaced, so it is written directly.

        with replacing("out/model.txt") as temporary:
            temporary.write_text("weights")
    """
    if os.path.exists(path) and not os.path.isfile(path):
        yield Path(path)
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays, since some writers choose a format by it. The name does not, since it may fill the limit.
    temporary = target.with_name(f".{os.urandom(8).hex()}.tmp{target.suffix[:16]}")
    temporary.touch(exist_ok=False)
    try:
        mode = temporary.stat().st_mode  # what the umask allows, learnt without setting it for every thread
        yield temporary
        temporary.chmod(mode)  # a writer may have put a private file of its own there
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
