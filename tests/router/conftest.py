import asyncio
import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from msgspec.structs import replace

from rig import serving
from shardline_cluster.state import ClusterState
from shardline_core.served import ServedModel
from shardline_core.tokenizer.tokenizer import Tokenizer

LLAMA_2_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('System messages come first') }}{% endif %}"
    "[{{ m.role }}] {{ m.content }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture(scope="session")
def byte_level_folder():
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


@pytest.fixture(scope="session")
def sentencepiece_folder(tmp_path_factory):
    """A tokenizer built as Llama 2's is: a BOS, a space put before the text, and bytes for unknown characters."""
    import tokenizers
    from tokenizers import decoders, models, normalizers, processors
    from transformers import PreTrainedTokenizerFast

    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("a", "t"), ("▁", "c"), ("▁c", "at"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyzé.", *(left + right for left, right in merges)]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    folder = tmp_path_factory.mktemp("sentencepiece")
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=LLAMA_2_TEMPLATE
    ).save_pretrained(os.fspath(folder))
    return folder


@pytest.fixture(scope="session")
def byte_level(byte_level_folder):
    return Tokenizer.load(byte_level_folder, [])


@pytest.fixture(scope="session")
def sentencepiece(sentencepiece_folder):
    return Tokenizer.load(sentencepiece_folder, [])


@pytest.fixture(scope="session", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def cluster_state():
    """Makes a ClusterState, with any fields changed."""
    state = ClusterState(
        epoch=1,
        version="v1",
        quantize="none",
        dtype="float32",
        vocab_size=49152,
        max_model_len=256,
        kv_cache_tokens=4096,
        max_running=2,
        replicas=(),
    )
    return lambda **changes: replace(state, **changes)


@pytest.fixture(scope="session")
def served(byte_level):
    """Makes a ServedModel, with any fields changed."""
    model = ServedModel(epoch=1, version="v1", tokenizer=byte_level, vocab_size=49152, max_model_len=256)
    return lambda **changes: replace(model, **changes)


@pytest.fixture
def run(served, cluster_state):
    """Runs a scenario against a router with one replica."""

    async def main(scenario, state, options):
        async with asyncio.timeout(60), serving(served(), cluster_state, state, **options) as rig:
            await scenario(rig)

    return lambda scenario, state="ready", **options: asyncio.run(main(scenario, state, options))


@pytest.fixture
def recite(served, cluster_state, tmp_path):
    """Runs a scenario against a router whose model recites. All of a test's rigs share a state folder."""
    from reciting import reciting

    async def main(scenario, options):
        async with reciting(served, cluster_state, **{"state_dir": str(tmp_path / "state")} | options) as rig:
            return await scenario(rig)

    return lambda scenario, **options: asyncio.run(main(scenario, options))
