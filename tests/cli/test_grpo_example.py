import runpy
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tiny import write_model

EXAMPLE = Path(__file__).parents[2] / "examples/grpo.py"


def test_the_examples_reward_rises_and_its_logprobs_agree_with_the_trainers(tmp_path):
    """A tiny random model cannot learn sums in a few steps, so it writes bytes, and is paid for the odd ones."""
    backend = Tokenizer(
        models.BPE({each: id for id, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(tmp_path)
    model = write_model(tmp_path, vocab_size=256)

    def reward(reply, _):
        return sum(token % 2 for token in reply.token_ids) / len(reply.token_ids)

    rewards, gaps = zip(*runpy.run_path(str(EXAMPLE))["train"](str(model), 10, 1e-2, 0, reward), strict=True)
    assert min(rewards[-3:]) > max(rewards[:3]) + 0.2 and max(gaps) < 1e-4
    assert len(EXAMPLE.read_text().splitlines()) < 100
