"""How a kernel reports an id out of range: one word in host memory, holding the value and where it was met.

A device-side assertion would ruin the CUDA context for the whole process. This leaves it fit for the next call.
"""

from rowforge.core.errors import OutOfRange

SITES = 1 << 16
LARGEST = 1 << 46


class Faults:
    def __init__(self) -> None:
        self._messages: list[tuple[str, str]] = []

    def __len__(self) -> int:
        return len(self._messages)

    def site(self, before: str, after: str) -> int:
        """Registers the words on either side of the offending value."""
        self._messages.append((before, after))
        return len(self._messages)

    def error(self, word: int) -> OutOfRange:
        found, site = divmod(word, SITES)
        before, after = self._messages[site - 1]
        return OutOfRange(f"{before} {found}{' or beyond' if abs(found) == LARGEST else ''} {after}")
