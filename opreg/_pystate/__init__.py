"""The Python state that a function reads and changes: globals, cells, attributes, items, arrays.

    watch = Watch()
    result = watch.run(fn, *args)
    watch.guards.failure()  # None while all that `fn` read and left alone is as it was.
    watch.changes           # What it changed. `watch.undo()` takes that back.
    watch.effects           # What it did that no guard can cover: a clock, a file, a thread.

Watching Python
---------------
A profile hook tells which code runs, just before it first does (`watch`). That code's bytecode
gives its access paths, such as `cfg.lr` (`bytecode`). Following those from the globals, the cells
and the arguments finds the places that it can touch (`reach`), and each place is copied as it is
found (`places`). No code can touch a place before that, so the copy is the state before the call.

An object *escapes* where a path ends at it: it is passed on, called, or put in a variable. From
then on any attribute name in any code that runs may be one of its own. That errs only towards
guards on what was never read, which cost a capture and no wrong result.
"""
