"""Ctrl-C at a chosen point."""

import sys


def interrupted(work, at):
    """Runs `work` with Ctrl-C at the `at`th place where Python looks for signals."""
    left, own = at, interrupted.__code__

    def profile(frame, event, argument):
        nonlocal left
        if event != "call":
            if event != "c_return" or frame.f_code is own:
                return
            # Since Python 3.14 the hook sees this call, but no signal parts a lock from its block.
            if argument.__name__ == "__enter__" and argument.__qualname__ == "RLock.__enter__":
                return
        left -= 1
        if not left:
            del argument  # The traceback of a real Ctrl-C does not hold the function called.
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return None if left > 0 else "swallowed"
