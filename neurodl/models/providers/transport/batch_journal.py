"""`BatchJournal`: the durable record of the batches that were submitted to one server and are not yet fully cached."""

import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from neurodl.errors import ModelError
from neurodl.io.write.atomic_files import open_atomic

# Providers delete a batch's results after 30 days.
_MAX_AGE_SECONDS = 31 * 24 * 3600


class Submission(Struct):
    """One batch. It is recorded before the batch is created, when only its input file has an id."""

    time_ns: int
    file_id: str
    request_ids: set[str]
    batch_id: str = ""


class BatchJournal:
    """A directory with one JSON file for each submission. It holds ids only, and no prompts or keys."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load_submissions(self) -> list[Submission]:
        """Return the submissions, the oldest first."""
        submissions = []
        for path in sorted(self._directory.glob("[0-9]*.json")):
            # Another run may delete the file.
            with suppress(OSError, msgspec.DecodeError):
                submission = msgspec.json.decode(path.read_bytes(), type=Submission)
                if time.time() - submission.time_ns / 1e9 < _MAX_AGE_SECONDS:
                    submissions.append(submission)
                else:
                    path.unlink()
        return submissions

    def save_submission(self, submission: Submission) -> None:
        """Write `submission`, or delete it if it has no requests left."""
        path = self._directory / f"{submission.time_ns}.json"
        try:
            if not submission.request_ids:
                return path.unlink(missing_ok=True)
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open_atomic(path, private=True) as file:
                file.write(msgspec.json.encode(submission))
        except OSError as error:
            raise ModelError(f"cannot record a batch in {self._directory}: {error.strerror}") from None
