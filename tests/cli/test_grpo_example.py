import runpy
from pathlib import Path

from tiny import write_servable_model

EXAMPLE = Path(__file__).parents[2] / "examples/grpo.py"


def test_the_examples_reward_rises_and_its_logprobs_agree_with_the_trainers(tmp_path):
    """A tiny random model cannot learn sums in a few steps, so it is paid for each token that it says twice."""
    assert len(EXAMPLE.read_text().splitlines()) < 100
    train = runpy.run_path(str(EXAMPLE))["train"]

    def reward(reply, _):
        return sum(token % 2 for token in reply.token_ids) / len(reply.token_ids)

    rewards, gaps = zip(*train(str(write_servable_model(tmp_path)), 8, 3e-2, 0, reward), strict=True)
    print(rewards, gaps)
    assert min(rewards[-2:]) > max(rewards[:2]) + 0.2 and max(gaps) < 1e-4
