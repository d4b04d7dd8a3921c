"""The transcripts of each thread, kept for as long as the supervisor remembers their runs. Used on the loop only."""

from collections import deque
from collections.abc import Callable

from agentfsm import Supervisor
from agentfsm.integrations.ag_ui.transcript import Transcript


class Threads:
    def __init__(self, runs: Supervisor) -> None:
        self._runs = runs
        self._by_conversation: dict[str, list[Transcript]] = {}
        self._kept: deque[tuple[str, Transcript]] = deque()

    def of(self, conversation: str) -> list[Transcript]:
        """The oldest first."""
        return self._by_conversation.get(conversation, []).copy()

    def newest(self, conversation: str, test: Callable[[Transcript], object]) -> Transcript | None:
        return next(filter(test, reversed(self.of(conversation))), None)

    def add(self, conversation: str, transcript: Transcript) -> None:
        self._by_conversation.setdefault(conversation, []).append(transcript)
        self._kept.append((conversation, transcript))
        for _ in range(2):  # Two are checked for each one added, so transcripts of forgotten runs can't pile up.
            conversation, transcript = entry = self._kept.popleft()
            if self._runs.get(transcript.run.id) is not None:
                self._kept.append(entry)
                continue
            self._by_conversation[conversation].remove(transcript)
            if not self._by_conversation[conversation]:
                del self._by_conversation[conversation]
