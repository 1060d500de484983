"""Hand out ranges of a file, each mapped into memory, and take them back."""

from __future__ import annotations

import bisect
import collections
import contextlib
import os
import threading
import weakref

from ._errors import OffloadError
from ._file import File
from ._system import PAGE, Mapping, punch_hole, round_up

FOLIO = 2 << 20  # The largest unit in which Linux caches a file.


class Extent:
    """A range of the file. Its room goes back when this object dies."""

    def __init__(self, file: File, mapping: Mapping, offset: int, nbytes: int) -> None:
        self.file = file
        self.mapping = mapping
        self.offset = offset
        self.nbytes = nbytes
        self.address = mapping.address + offset


class Extents:
    """The file is extents and holes up to `_top`, and then room that `reserve` has claimed, up to `_end`."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._top = self._end = 0
        self._holes: list[tuple[int, int]] = []  # (start, stop), in order, none touching another.
        # The garbage collector may free an extent at any moment, also under the lock, so it only leaves a note.
        self._returned: collections.deque[tuple[int, int]] = collections.deque()
        self._mapping: Mapping | None = None

    def reserve(self, nbytes: int) -> None:
        self._check_process()
        with self._lock:
            self._grow(self._end + round_up(nbytes, PAGE))

    def take(self, nbytes: int) -> Extent:
        self._check_process()
        nbytes = round_up(nbytes, PAGE)
        alignment = FOLIO if nbytes >= 2 * FOLIO else PAGE  # Only whole folios are written directly.
        with self._lock:
            while self._returned:
                self._add_hole(*self._returned.popleft())
            offset = self._take_hole(nbytes, alignment) if self._top == self._end else None
            if offset is None:
                offset = self._take_top(nbytes, alignment)
            assert self._mapping is not None
            extent = Extent(self._file, self._mapping, offset, nbytes)
        weakref.finalize(extent, self._give_back, self._mapping, offset, nbytes).atexit = False
        return extent

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise OffloadError("This FileStore belongs to the parent process. Make a new one after the fork.")

    def _take_hole(self, nbytes: int, alignment: int) -> int | None:
        for index, (start, stop) in enumerate(self._holes):
            offset = round_up(start, alignment)
            if offset + nbytes <= stop:
                self._file.claim(offset, nbytes)
                self._holes[index : index + 1] = [
                    (a, b) for a, b in ((start, offset), (offset + nbytes, stop)) if a < b
                ]
                return offset
        return None

    def _take_top(self, nbytes: int, alignment: int) -> int:
        offset = round_up(self._top, alignment)
        if offset > self._top:  # The reserved room moves up by the gap, and stays as large.
            self._grow(self._end + offset - self._top)
            punch_hole(self._file.descriptor, self._top, offset - self._top)
            self._add_hole(self._top, offset)
            self._top = offset
        self._grow(offset + nbytes)
        self._top = offset + nbytes
        return offset

    def _grow(self, end: int) -> None:
        if end <= self._end:
            return
        try:
            self._file.claim(self._end, end - self._end)
            if self._mapping is None or self._mapping.nbytes < end:
                self._map(2 * end)  # Older mappings last as long as their extents. Doubling keeps them few.
        except OffloadError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._file.descriptor, self._end)
            raise
        self._end = end

    def _map(self, nbytes: int) -> None:
        try:
            self._mapping = Mapping(self._file.descriptor, nbytes)
        except OSError as error:
            raise self._file.explain(f"map {nbytes:,} bytes", error) from error

    def _add_hole(self, start: int, stop: int) -> None:
        index = bisect.bisect(self._holes, (start, stop))
        if index < len(self._holes) and self._holes[index][0] == stop:
            stop = self._holes.pop(index)[1]
        if index and self._holes[index - 1][1] == start:
            index -= 1
            start = self._holes.pop(index)[0]
        self._holes.insert(index, (start, stop))

    def _give_back(self, mapping: Mapping, offset: int, nbytes: int) -> None:
        if os.getpid() != self._process:  # A forked child shares the file, and its parent still uses the extent.
            return
        if not punch_hole(self._file.descriptor, offset, nbytes):
            zeros = bytes(min(nbytes, FOLIO))
            position = offset
            stop = offset + nbytes
            try:
                while position < stop:
                    position += os.pwrite(self._file.descriptor, zeros[: stop - position], position)
            except OSError:
                return  # Room that cannot be cleared is never handed out again.
            finally:
                mapping.drop_pages(offset, nbytes)
        self._returned.append((offset, offset + nbytes))
