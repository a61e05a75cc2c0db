"""Fails if opreg's modules import one another in a cycle, inside functions too."""

import graphlib
import sys

import grimp

imports = grimp.build_graph("opreg", exclude_type_checking_imports=True, cache_dir=None)
needs = {module: imports.find_modules_directly_imported_by(module) for module in imports.modules}
try:
    graphlib.TopologicalSorter(needs).prepare()
except graphlib.CycleError as error:
    sys.exit(f"An import cycle: {' imports '.join(reversed(error.args[1]))}")
