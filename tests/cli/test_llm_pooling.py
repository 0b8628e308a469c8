"""`LLM` with decoders that embed or rerank, against sentence-transformers on the same small model."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from shardline import LLM
from tiny import write_servable_model

TEXTS = ["A cat sleeps.", "Été 🦫", "Far too long. " * 40]
TEMPLATE = (
    "{% for m in messages if m.role in ('system', 'query', 'document') %}<{{ m.role }}>\n{{ m.content }}\n{% endfor %}"
    "<|im_end|>\n<|im_start|>assistant\n"
)


@pytest.fixture
def folder(tmp_path):
    return write_servable_model(tmp_path / "model", family="qwen3")


def test_an_embedder_takes_its_prompts_and_length_from_its_files(folder, tmp_path):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    text = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    decoder = modules.Transformer(
        str(folder), max_seq_length=48, modality_config=text, module_output_name="token_embeddings"
    )
    stages = [decoder, modules.Pooling(decoder.get_embedding_dimension(), "lasttoken"), modules.Normalize()]
    model = SentenceTransformer(modules=stages, prompts={"query": "Instruct: find\nQuery:"}, device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved", dtype="float32", threads=1) as llm:
        for kind, expected in ("query", model.encode_query(TEXTS)), ("document", model.encode_document(TEXTS)):
            found = llm.embed(TEXTS, input_type=kind, truncate_prompt_tokens=-1)
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_a_reranker_writes_and_cuts_pairs_with_its_chat_template(folder, tmp_path):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    model = CrossEncoder(
        str(folder), max_length=48, prompts={"web": "Find it"}, default_prompt_name="web", device="cpu"
    )
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved", dtype="float32", threads=1) as llm:
        found = llm.score("Who sleeps?", TEXTS, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(found, model.predict([("Who sleeps?", text) for text in TEXTS]), rtol=0, atol=1e-4)
