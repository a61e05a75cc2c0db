"""Trains, quantizes and exports a network for digits, and prints its accuracy at each step."""

import argparse
import sys

try:
    import onnx  # noqa: F401  (Found missing now, and not after the training.)

    from . import story
except ModuleNotFoundError as error:
    sys.exit(f"This example needs {error.name}: pip install '.[examples]'")


def main():
    parser = argparse.ArgumentParser(prog="python -m examples.quantize", description=__doc__)
    parser.add_argument("path", nargs="?", default="digits.onnx", help="(default: digits.onnx)")
    parser.add_argument("--show-graph", action="store_true", help="print the exported graph")
    options = parser.parse_args()
    graph = story.run(options.path, lambda step, accuracy: print(f"{accuracy:6.1%}  {step}"))
    if options.show_graph:
        print(graph)


main()
