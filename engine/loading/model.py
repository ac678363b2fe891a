"""The steps of `Engine.load`: check the options, fetch the files, and start the model on its device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Self

from engine.checkpoint.fingerprint import fingerprint, sampled_fingerprint
from engine.files import ModelFiles
from engine.loading.settings import Settings
from engine.loading.startup import require_room, start
from engine.options import LoadOptions
from engine.readout.calibration import Calibration
from engine.runtime.worker import Worker


@dataclass(frozen=True)
class LoadedModel:
    """A model that runs on its device thread. Whoever holds it must close `worker`."""

    files: ModelFiles
    worker: Worker
    calibration: Calibration | None  # read from its file, and not yet checked against the model
    fingerprint: str
    sampled_fingerprint: Callable[[], str]  # only a calibration from release 0.1.0 needs it

    @classmethod
    def load(cls, model: str | Path, options: LoadOptions) -> Self:
        """`options` is complete. The quick steps come first, so that a mistake costs no download."""
        settings, weights, path = Settings.resolve(**options), options["weights"], options["calibration"]
        calibration = None if path is None else Calibration.load(Path(path))
        files = ModelFiles.find(
            model,
            options["adapter"],
            options["template"],
            options["orders"],
            options["trust_remote_code"],
            revision=options["revision"],
            weights=weights is None,
            require_room=partial(require_room, settings),
        )
        source = files.source
        worker = Worker(partial(start, source, settings, weights), options["max_queue"])
        try:
            # The caller's tensors are not kept, so they are sampled now. Files can be sampled on demand.
            known = None if weights is None else sampled_fingerprint(source, weights)
            sampled = cache(lambda: known or sampled_fingerprint(source))
            return cls(files, worker, calibration, fingerprint(source, weights), sampled)
        except BaseException:
            worker.close()
            raise
