"""A token bucket. The caller supplies the time."""


class Bucket:
    def __init__(self, capacity: float, per_second: float, now: float) -> None:
        self._capacity = capacity
        self._per_second = per_second
        self._level = capacity
        self._time = now

    def resize(self, capacity: float, per_second: float) -> None:
        """What has been spent stays spent."""
        self._level += capacity - self._capacity
        self._capacity, self._per_second = capacity, per_second

    def take(self, amount: float, now: float) -> bool:
        """Take the whole amount, or nothing."""
        if now > self._time:
            self._level = min(self._capacity, self._level + (now - self._time) * self._per_second)
            self._time = now
        if amount > self._level:
            return False
        self._level -= amount
        return True
