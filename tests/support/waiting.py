import time

TIMEOUT = 60


def until(condition, timeout=TIMEOUT, interval=0.02):
    """Wait for a condition and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(interval)
    return value


def holds(condition, seconds):
    """Check that something stays true. Only for showing that a thing does not happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.05)
