"""Where a random agent's writes land."""

import threading

import agentfsm as fsm


class Service:
    def __init__(self):
        self.landed = []
        """The key and the call's number of each write that stands."""
        self.numbers = {}
        """By key, for every write that has landed, undone or not."""
        self.asked_about = set()
        """The keys that a lookup has found, or that were sent again."""
        self._begun, self._void = set(), set()
        self._lock = threading.Lock()

    def begin(self, key):
        with self._lock:
            (self.asked_about if key in self._begun else self._begun).add(key)

    def apply(self, key, number, *, honour_key):
        with self._lock:
            if key in self._void:
                raise fsm.NotApplied
            if not honour_key or (key, number) not in self.landed:
                self.landed.append((key, number))
                self.numbers[key] = number

    def verdict(self, key):
        number = dict(self.landed).get(key)
        if number is None:
            return fsm.NotApplied()
        self.asked_about.add(key)
        return fsm.Applied(number)

    def void(self, key):
        with self._lock:
            self._void.add(key)
            self.landed = [entry for entry in self.landed if entry[0] != key]
