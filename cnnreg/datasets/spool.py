"""A temporary file for images that can't be read in place."""

import tempfile
import threading
import weakref

from cnnreg.datasets.expansion import ExpansionLimit
from cnnreg.datasets.samples import Span
from cnnreg.errors import UnavailableError


class Spool:
    """Holds the images of Parquet files and compressed shards. It has no name, so it can't be left behind."""

    def __init__(self) -> None:
        self._file, self._size = tempfile.TemporaryFile(), 0  # noqa: SIM115 (it lives as long as its samples)
        self.lock = threading.RLock()
        weakref.finalize(self, self._file.close)

    def add(self, content: bytes, limit: ExpansionLimit) -> Span:
        """Store an image, within the limit of the file that held it. The span lives as long as the spool."""
        limit.claim(len(content))
        with self.lock:
            try:
                self._file.write(content)
                self._file.flush()
            except OSError as error:
                raise UnavailableError(
                    f"can't unpack images into {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
                ) from None
            self._size += len(content)
            return Span(self._file.fileno(), self._size - len(content), len(content))

    def holding(self, span: Span) -> Span:
        """The same span. A partial call of this keeps the spool alive."""
        return span
