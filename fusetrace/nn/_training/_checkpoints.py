"""A run's folder of checkpoints, which a kill at any moment leaves fit to resume from."""

import contextlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusetrace._files import replacing
from fusetrace.ir.errors import Error
from fusetrace.nn._module import File
from fusetrace.nn._training._arguments import require
from fusetrace.nn._training._hooks import FitState

LATEST, BEST = "latest.safetensors", "best.safetensors"
_NUMBERED = re.compile(r"epoch-(\d{4,})\.safetensors")


class Checkpoints:
    """Files are written in a subfolder of our own and then moved, so whatever is found in there is rubbish."""

    def __init__(self, folder: File, keep_last: int, metadata: Mapping[str, Any]) -> None:
        self.folder, self._keep_last, self._metadata = Path(folder), keep_last, metadata
        self._staging = self.folder / ".fusetrace-saving"

    def prepare(self, resumed: Path | None) -> None:
        """Make sure that no other run's checkpoints would be overwritten, and clear up after a killed save."""
        is_ours = resumed is not None and resumed.parent.resolve() == self.folder.resolve()
        advice = "Pass resume_from=True to go on with it, or choose another checkpoint_dir."
        require(is_ours or not (self.folder / LATEST).exists(), f"{self.folder} holds an earlier run. {advice}")
        self._staging.mkdir(parents=True, exist_ok=True)  # which fails now if the folder cannot be written
        shutil.rmtree(self._staging)

    def save(self, state: FitState) -> None:
        """Record the epoch that has just ended."""
        from fusetrace.nn._files import save_checkpoint

        copies = [BEST] if state.best is state.history[-1] else []
        copies += [f"epoch-{state.epoch:04}.safetensors"] if self._keep_last else []
        metadata = {**self._metadata, "epoch": state.epoch, "step": state.step}
        extra = {"history": [{name: repr(x) for name, x in record.items()} for record in state.history]}
        trainer, staged = state.trainer, self._staging / LATEST
        try:
            save_checkpoint(trainer.model, staged, trainer.optimizer, metadata, None, extra=extra)
            for name in copies:
                with replacing(self._staging / name) as temporary:
                    shutil.copyfile(staged, temporary)
            for name in [*copies, LATEST]:  # until the last has moved, resuming repeats the epoch and its files
                os.replace(self._staging / name, self.folder / name)
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)
        self.prune(state.epoch)

    def prune(self, epoch: int) -> None:
        """Delete the numbered checkpoints that are too old to keep after `epoch`."""
        for path in list(self.folder.iterdir()) if self._keep_last else ():
            match = _NUMBERED.fullmatch(path.name)
            if match and int(match[1]) <= epoch - self._keep_last and _epoch_in(path) == int(match[1]):
                path.unlink()


def _epoch_in(path: Path) -> int | None:
    """The epoch after which a trainer wrote this file, if one did."""
    from fusetrace.nn._files import read_metadata

    with contextlib.suppress(Error, OSError):
        metadata = read_metadata(path)
        return metadata.get("epoch") if "step" in metadata else None
    return None


def find(resume_from: File | bool | None, checkpoints: Checkpoints | None) -> Path | None:
    """The file to resume from, or None to start afresh."""
    if resume_from is None or resume_from is False:
        return None
    if resume_from is True:
        assert checkpoints is not None
        return latest if (latest := checkpoints.folder / LATEST).exists() else None
    return path / LATEST if (path := Path(resume_from)).is_dir() else path


def restore(path: Path, state: FitState) -> None:
    """Put the model, the optimizer, the random state and `state` back as they were saved."""
    from fusetrace.nn._files import load_checkpoint, read_metadata

    advice = "To start from its weights, use model.load_checkpoint."
    require({"epoch", "step"} <= read_metadata(path).keys(), f"{path} was not written by a Trainer. {advice}")
    loaded = load_checkpoint(state.trainer.model, path, state.trainer.optimizer, True, None)
    require("history" in (loaded.get("extra", {})), f"{path} was not written by a Trainer. {advice}")
    state.epoch, state.step = loaded["metadata"]["epoch"], loaded["metadata"]["step"]
    # Scores are stored as text, since JSON has no NaN.
    records = loaded["extra"]["history"]
    state.history = [{name: (int if name == "epoch" else float)(x) for name, x in r.items()} for r in records]
