"""Answers a question with a Llama that runs on the example's kernels."""

import argparse
import contextlib
import itertools
import math
import sys

try:
    import torch
    import triton
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from . import triton_on_cpu
    from .generation import MODES, generate
except ModuleNotFoundError as error:
    sys.exit(f"This example needs {error.name}: pip install '.[examples]'")

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.llm_kernels", description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=20, help="the most to add (default: 20)")
    parser.add_argument("--model", default=DEFAULT, help="a name on the Hub, or a folder")
    parser.add_argument("--mode", choices=MODES, default="eager")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, greedy")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.tokens < 1 or not 0 <= options.temperature < math.inf:
        parser.error("ask for at least one token, at a finite temperature of 0 or more")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU: leave --device out")

    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        chat = [{"role": "user", "content": options.question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {error}")

    with triton_on_cpu() if triton.knobs.runtime.interpret else contextlib.nullcontext():
        (tokens,) = generate(
            model.to(options.device),
            [prompt],
            options.tokens,
            mode=options.mode,
            temperature=options.temperature,
            generator=torch.Generator(options.device).manual_seed(options.seed),
        )
    answer = itertools.takewhile(lambda token: token != tokenizer.eos_token_id, tokens)
    print(tokenizer.decode(list(answer)))


main()
