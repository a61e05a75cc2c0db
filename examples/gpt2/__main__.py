"""Continues a prompt with GPT-2, running one captured graph for every token."""

import argparse
import sys
import time

from .graphs import capture_step, generate

try:
    from . import hub
except ModuleNotFoundError as error:
    sys.exit(f"This example needs {error.name}: pip install '.[examples]'")


def main():
    parser = argparse.ArgumentParser(prog="python -m examples.gpt2", description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add (default: 20)")
    parser.add_argument("--model", default=hub.DEFAULT, help="a name on the Hub, or a folder")
    parser.add_argument("--show-graph", action="store_true", help="print the decode step")
    options = parser.parse_args()
    if not options.prompt or options.tokens < 1:
        parser.error("give a prompt that is not empty, and ask for at least one token")

    try:
        model, tokenizer = hub.load_model(options.model), hub.load_tokenizer(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {error}")
    prompt = tokenizer.encode(options.prompt).ids
    length = len(prompt) + options.tokens
    if length > model.max_length:
        parser.error(f"that makes {length} tokens, but the model takes {model.max_length} at most")

    cache = model.new_cache(length)
    step = capture_step(model, cache)
    if options.show_graph:
        print(step)

    start = time.perf_counter()
    tokens = list(generate(step, cache, prompt, options.tokens))
    each = (time.perf_counter() - start) / (length - 1)
    print(tokenizer.decode(prompt + tokens))
    print(
        f"[{len(step.nodes)} nodes, {len(step.copies())} copies, {each * 1e3:.0f} ms a token]",
        file=sys.stderr,
    )


main()
