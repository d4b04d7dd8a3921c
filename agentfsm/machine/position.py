"""Where a run or a conversation stands in its phases, as a store keeps it, and each way in which that can change.

A change is decided on the position that its run knows, and made again on the stored one, which another run may have
changed meanwhile. So each method checks what its decision rested on, and changes nothing if that no longer holds.
"""

from collections.abc import Iterable
from typing import NamedTuple

from attrs import evolve, frozen

_MOST_MOVES = 256
"""How many moves since a checkpoint a resume can replay."""
_MOST_COUNTED = 64


class Move(NamedTuple):
    source: str
    trigger: str
    dest: str
    tool: str | None = None
    """The tool whose success fired it."""
    refused: tuple[str, ...] = ()
    """The writes that were refused in `source` before it."""


class OpenWrite(NamedTuple):
    """A write that fires an `on=` row if it turns out to have happened. Until that is known, it holds the others."""

    key: str
    tool: str


@frozen(kw_only=True)
class Position:
    phase: str
    entered_at: float
    """Unix time on the store's clock."""
    turns: int = 0
    """The model calls in this phase, if it has a limit on them."""
    open_writes: tuple[OpenWrite, ...] = ()
    counted: tuple[str, ...] = ()
    """The keys of the latest writes that have had their `on=` rows tried, so that a replay fires none again."""
    trail: tuple[Move, ...] = ()
    """The agent's moves since its checkpoint."""
    trail_of: str | None = None
    """Names that run and that checkpoint."""
    finished: bool = False
    """A run has completed in an end, so the conversation's next run begins afresh."""
    writer: tuple[str, int] = ("", 0)
    """Who last changed it, and the number of that change. A commit that is repeated makes no change twice."""

    def started_in(self, phase: str, now: float) -> Position:
        return evolve(self, phase=phase, entered_at=now, turns=0, trail=(), trail_of=None, finished=False)

    def after_turn(self, phase: str) -> Position:
        return evolve(self, turns=self.turns + 1) if phase == self.phase else self

    def after_move(self, move: Move, now: float, trail_of: str | None, known: tuple[OpenWrite, ...]) -> Position:
        """`known` are the open writes that the move may overtake. A caller's move has no trail, and ends any."""
        if move.source != self.phase or not set(self.open_writes) <= set(known):
            return self
        trail = (*(self.trail if trail_of == self.trail_of else ()), move)[-_MOST_MOVES:] if trail_of else ()
        moved = self if move.dest == move.source else self.started_in(move.dest, now)
        return evolve(moved, trail=trail, trail_of=trail_of)

    def after_intent(self, write: OpenWrite) -> Position:
        return self if write in self.open_writes else evolve(self, open_writes=(*self.open_writes, write))

    def without_write(self, key: str) -> Position:
        return evolve(self, open_writes=tuple(write for write in self.open_writes if write.key != key))

    def after_write(self, key: str, phase: str, move: Move | None, now: float, trail_of: str) -> Position:
        """The write has happened, and `move` is what its rows made of that in `phase`."""
        if key in self.counted or phase != self.phase:
            return self
        settled = evolve(self.without_write(key), counted=(*self.counted, key)[-_MOST_COUNTED:])
        return settled if move is None else settled.after_move(move, now, trail_of, settled.open_writes)

    def after_checkpoint(self, old: str, new: str, still_ahead: tuple[Move, ...]) -> Position:
        return evolve(self, trail=still_ahead, trail_of=new) if self.trail_of == old else self

    def after_completion(self, ends: tuple[str, ...]) -> Position:
        return evolve(self, finished=self.phase in ends and not self.open_writes)


def waits_for(positions: Iterable[Position], key: str) -> bool:
    """Whether a phase has yet to follow this write's verdict, so that a store must keep its entry."""
    return any(write.key == key for position in positions for write in position.open_writes)


class Replay:
    """The moves that a resumed agent made after its checkpoint. It is expected to take the same path again."""

    def __init__(self, trail: tuple[Move, ...] = ()) -> None:
        self.phases = {move.source for move in trail}
        self.ahead = trail
        """Those that it has yet to come to."""
        self._refusals = list(trail[0].refused) if trail else []

    def next_by_hand(self, trigger: str) -> Move | None:
        return next((move for move in self.ahead if move.tool is None and move.trigger == trigger), None)

    def next_on(self, tool: str) -> Move | None:
        return next((move for move in self.ahead if move.tool == tool), None)

    def come_to(self, move: Move) -> None:
        """The moves before it are passed too, since nobody fires a time limit again."""
        self.ahead = self.ahead[self.ahead.index(move) + 1 :]
        self._refusals = list(self.ahead[0].refused) if self.ahead else []

    def take_refusal(self, tool: str) -> str | None:
        """The phase that refused this write here. Were it let through now, the agent's later call would repeat it."""
        if tool not in self._refusals:
            return None
        self._refusals.remove(tool)
        return self.ahead[0].source
