"""Write a report as its results come in."""

from __future__ import annotations

import json
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import IO, TYPE_CHECKING

from tensorferry.blob import Blob
from tensorferry.errors import RunError, TensorferryError
from tensorferry.files import File, FileInfo
from tensorferry.storage import Location, Storage
from tensorferry.store.strict_json import spelled_out
from tensorferry_jobs.report.destination import Destination
from tensorferry_jobs.report.results import Report, Result
from tensorferry_jobs.report.summary import Summary

if TYPE_CHECKING:
    from tensorferry_jobs.report.html import Page

# The page of a run that is under way is renewed after a tenth of the time that the run has taken.
_RENEWAL_SHARE, _LEAST_RENEWAL_SECONDS = 0.1, 60


class Recorder(Report):
    """A local report file gets each line at once, so that a killed run leaves what it did."""

    def __init__(
        self, summary: Summary, location: Location | None = None, html: Location | None = None
    ) -> None:
        super().__init__()
        self.summary = summary
        self._lines, self._html = (Destination(each) if each else None for each in (location, html))
        self.destinations = [each for each in (self._lines, self._html) if each]
        summary.is_piped = bool(self._lines and self._lines.is_stream)
        self.has_begun = False
        self._copy: IO[bytes] | None = None
        self._page: Page | None = None
        self._made_at = datetime.now(UTC)  # the first step is under way well before `begin`
        self._began = self._renew_at = 0.0

    def begin(self) -> None:
        """Each step calls this, once it knows that the report's files are safe to write."""
        if self.has_begun:
            self._renew_page()
            return
        self.has_begun, self._began = True, time.monotonic()
        self._renew_at = self._began + _LEAST_RENEWAL_SECONDS
        if self._html:
            from tensorferry_jobs.report.html import Page

            self._page = Page(self.summary, self._made_at)
            # Replace the page now, or a killed run would leave the last run's good news in place.
            self._html.reset(self._page.render())
        if self._lines and self._lines.root.remote:
            self._lines.reset(b"")
        elif self._lines:
            self._copy = self._lines.open()

    def add(self, result: Result) -> None:
        result.time = datetime.now(UTC).isoformat(timespec="milliseconds")
        row = {name: getattr(result, name) for name in Result.__slots__}
        if result.details:
            row["details"] = spelled_out(result.details)
        line = f"{json.dumps(row)}\n".encode()
        try:
            self._spool.seek(self._size)
            self._spool.write(line)
            if self._copy:
                self._copy.write(line)
        except OSError as error:
            raise RunError(f"cannot write the report: {error.strerror}") from None
        self._size += len(line)
        self.counts[result.status] += 1
        entry = self.summary.add(result)
        if self._page:
            self._page.add(entry)
            if time.monotonic() >= self._renew_at:
                self._renew_page()

    def _renew_page(self) -> None:
        if self._html and self._page and not self._html.is_stream:
            with suppress(TensorferryError):  # the page that is there says that it is unfinished
                self._html.save(self._page.render())
        now = time.monotonic()
        self._renew_at = now + max(_LEAST_RENEWAL_SECONDS, (now - self._began) * _RENEWAL_SHARE)

    @property
    def position(self) -> int:
        return self._size

    def save(self, storage: Storage, name: str, start: int = 0) -> None:
        """Write the lines from a position on."""
        lines = _Spooled(self._spool, self._size).slice(start, self._size - start)
        storage.write(File(FileInfo(name, lines.size), lines), overwrite=True)

    def close(self) -> None:
        had_begun, self.has_begun = self.has_begun, False
        page, self._page = self._page, None
        if self._copy:
            self._copy.close()
        elif had_begun and self._lines and self._lines.root.remote:
            self.save(*self._lines.root.parent())
        if self._html and page:
            self._html.save(page.render())


class _Spooled(Blob):
    def __init__(self, spool: IO[bytes], size: int) -> None:
        self._spool = spool
        self._lock = threading.Lock()  # a stream reads ahead in threads
        self.size = size

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._spool.seek(offset)
            return self._spool.read(length)
