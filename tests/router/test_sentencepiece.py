import json

import sentencepiece

from shardline_core.tokenizer.tokenizer import Tokenizer


def test_a_folder_with_only_a_sentencepiece_model_loads(tmp_path):
    lines = [f"the quick brown fox number {i} jumps over the lazy dog" for i in range(50)]
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, model_type="bpe", vocab_size=330, byte_fallback=True
        )
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert Tokenizer.load(tmp_path, ()).encode("the lazy fox é", False) == original.encode("the lazy fox é")
