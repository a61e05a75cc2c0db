"""Ctrl-C at a chosen point."""

import sys


def interrupted(work, at):
    """Runs `work` with Ctrl-C at the `at`th place where Python looks for signals."""
    left = [at]

    def profile(frame, event, argument):
        # Since Python 3.14 the hook sees this call, but no signal parts a lock from its block.
        if event == "c_return" and argument.__qualname__ == "RLock.__enter__":
            return
        if event in ("call", "c_return") and frame.f_code is not interrupted.__code__:
            left[0] -= 1
            if not left[0]:
                del argument  # The traceback of a real Ctrl-C does not hold the function called.
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return None if left[0] > 0 else "swallowed"
