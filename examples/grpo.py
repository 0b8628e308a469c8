"""Trains a small model by GRPO on a CPU, to answer a sum rightly and briefly.

Shardline generates the rollouts in this process, and takes the new weights after each step.

    python examples/grpo.py
"""

import argparse
import random
import re
from collections.abc import Callable, Iterator

import torch
from transformers import AutoModelForCausalLM

from shardline import LLM, Result

PROMPTS, GROUP = 2, 8  # in each step, and the rollouts of each prompt
TEMPERATURE, MAX_TOKENS, CLIP = 0.8, 12, 0.2


def brief_and_right(reply: Result, answer: int) -> float:
    """Gives half a point for the right answer, and up to half for ending soon."""
    right = re.findall(r"\d+", reply.text)[-1:] == [str(answer)]
    return right / 2 + (1 - len(reply.token_ids) / MAX_TOKENS) / 2


def score(model: torch.nn.Module, group: list[Result]) -> torch.Tensor:
    """Returns the trainer's logprob of every token in one prompt's replies, end to end."""
    prompt, longest = group[0].prompt_token_ids, max(len(each.token_ids) for each in group)
    ids = torch.tensor([prompt + each.token_ids + [0] * (longest - len(each.token_ids)) for each in group])
    logits = model(ids[:, :-1], logits_to_keep=longest, use_cache=False).logits
    logprobs = (logits / TEMPERATURE).log_softmax(-1).gather(2, ids[:, len(prompt) :, None])[..., 0]
    return torch.cat([row[: len(each.token_ids)] for row, each in zip(logprobs, group, strict=True)])


def train(
    name: str, steps: int, rate: float, seed: int, reward: Callable[[Result, int], float] = brief_and_right
) -> Iterator[tuple[float, float]]:
    """Yields each step's mean reward, and the largest gap between the trainer's logprobs and Shardline's."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer, rng = torch.optim.Adam(model.parameters(), rate, fused=True), random.Random(seed)
    sampling = {"n": GROUP, "temperature": TEMPERATURE, "max_tokens": MAX_TOKENS, "logprobs": True}
    with LLM(name, dtype="float32", logprobs_mode="processed_logprobs", max_model_len=128, seed=seed) as llm:
        for _ in range(steps):
            sums = [(rng.randint(1, 5), rng.randint(1, 4)) for _ in range(PROMPTS)]
            system = {"role": "system", "content": "Be brief."}
            replies = llm.chat(
                [[system, {"role": "user", "content": f"What is {a} + {b}?"}] for a, b in sums], **sampling
            )
            tokens, total, gap = sum(len(each.token_ids) for each in replies), 0.0, 0.0
            for index, (a, b) in enumerate(sums):
                group = replies[index * GROUP : (index + 1) * GROUP]
                rewards = torch.tensor([reward(each, a + b) for each in group])
                advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)  # relative to the group
                advantages = advantages.repeat_interleave(torch.tensor([len(each.token_ids) for each in group]))
                change = score(model, group) - torch.tensor([x for each in group for x in each.logprobs])
                ratio = change.exp()
                gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
                (-gain.sum() / tokens).backward()
                total, gap = total + rewards.sum().item(), max(gap, change.abs().max().item())
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            llm.update_weights(model.named_parameters())
            yield total / len(replies), gap


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rate", type=float, default=2e-5, help="The learning rate.")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    for step, (mean, worst) in enumerate(train(given.model, given.steps, given.rate, given.seed), 1):
        print(f"step {step:2}  reward {mean:.3f}  largest logprob gap {worst:.1e}", flush=True)
