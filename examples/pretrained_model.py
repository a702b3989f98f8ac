"""Runs a pretrained language model on the NKI attention kernels, and checks it against Transformers' eager attention.

    pip install -e ".[transformers]"
    python examples/pretrained_model.py [--model NAME_OR_FOLDER]

The kernels run on the emulator. The exit status is 1 if the two disagree.
"""

from __future__ import annotations

import argparse
import sys
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nki_samples.torch
from nki_samples import emulator

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
TEXT = "Alice was beginning to get very tired of sitting by her sister on the bank, and of having nothing to do."
PROMPT = "The capital of France is"
TOLERANCE = 1e-3
"""The most that a logit or a loss may differ, in float32."""


@dataclass
class Run:
    logits: torch.Tensor
    tokens: list[int]
    losses: list[float]


def load(names: list[str]) -> tuple[Any, Any]:
    """The first of these models that can be had, and its tokenizer."""
    failures = []
    for name in names:
        try:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="nki")
            return model, AutoTokenizer.from_pretrained(name)
        except OSError as error:
            failures.append(f"{name}: {error}")
    raise OSError("no model could be loaded\n" + "\n".join(failures))


def run(model: Any, tokenizer: Any, new_tokens: int, steps: int) -> Run:
    """Read a text, continue a prompt, and fine-tune on the text. The weights are put back afterwards."""
    text, prompt = (tokenizer(words, return_tensors="pt") for words in (TEXT, PROMPT))
    model.eval()  # Also for fine-tuning: the two implementations would draw different dropout masks.
    with torch.no_grad():
        logits = model(**text).logits
        tokens = model.generate(**prompt, max_new_tokens=new_tokens, do_sample=False, pad_token_id=0)[0].tolist()

    # Only the attention layers learn, so every step depends on the backward kernel.
    for name, weight in model.named_parameters():
        weight.requires_grad_("attn" in name or "attention" in name)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    original = [weight.detach().clone() for weight in weights]
    optimizer, losses = torch.optim.SGD(weights, lr=0.02), []
    for _ in range(steps):
        loss = model(**text, labels=text.input_ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    for weight, values in zip(weights, original, strict=True):
        weight.data = values
    return Run(logits, tokens, losses)


def compare(model: Any, tokenizer: Any, new_tokens: int, steps: int) -> bool:
    """Print both runs and the kernels' time, and return whether the runs agree."""
    with emulator.record() as profiles:
        ours = run(model, tokenizer, new_tokens, steps)
    model.set_attn_implementation("eager")
    eager = run(model, tokenizer, new_tokens, steps)

    logit_gap = (ours.logits - eager.logits).abs().max().item()
    print(f"{model.name_or_path}: logits differ by at most {logit_gap:.1e}")
    for name, result in (("nki", ours), ("eager", eager)):
        losses = " ".join(f"{loss:.4f}" for loss in result.losses)
        print(f"{name:>6}: {tokenizer.decode(result.tokens)!r}, losses {losses}")

    for kernel in dict.fromkeys(profile.kernel for profile in profiles):
        times = [profile.latency_us for profile in profiles if profile.kernel == kernel]
        print(f"{kernel:>15}: {len(times):4} launches, {sum(times) / 1e3:6.2f} ms modelled")
    total = sum(profile.latency_us for profile in profiles) / 1e3
    print(f"Modelled time of the kernels on {profiles[0].target}, lnc={profiles[0].lnc}: {total:.2f} ms")

    gaps = [logit_gap, *(abs(one - other) for one, other in zip(ours.losses, eager.losses, strict=True))]
    return ours.tokens == eager.tokens and all(gap < TOLERANCE for gap in gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help=f"by default {', else '.join(MODELS)}")
    parser.add_argument("--new-tokens", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4, help="of fine-tuning")
    arguments = parser.parse_args()

    nki_samples.torch.register()
    try:
        model, tokenizer = load([arguments.model] if arguments.model else list(MODELS))
    except OSError as error:
        sys.exit(str(error))
    if not compare(model, tokenizer, arguments.new_tokens, arguments.steps):
        sys.exit("the kernels disagree with eager attention")


if __name__ == "__main__":
    main()
