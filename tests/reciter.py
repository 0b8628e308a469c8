"""A real one-layer Llama whose weights are set by hand, so that it recites fixed replies at any temperature.

Each ordinary token of a reply gets an id of its own, which is spelled like SmolLM2's but which no prompt encodes to.
These ids and the cues are the model's states. Its one head attends to the latest state, and its MLP has a neuron for
each step of each reply, which fires on that state and the last token. It needs float32.
"""

import json
import math
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|im_end|>"
_TURNS = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{% if m.role == 'tool' %}<tool_response>\n{{ m.content }}\n</tool_response>{% else %}{{ m.content }}{% endif %}"
    "{% for c in m.tool_calls or [] %}<tool_call>\nCALL\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
# Templates with the marks of Qwen3 and of Qwen3-Coder.
QWEN = _TURNS.replace("CALL", '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}')
CODER = _TURNS.replace(
    "CALL",
    "<function={{ c.function.name }}>\n{% for key, value in c.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>",
)
MARKS = ("<think>", "</think>", "<tool_call>", "</tool_call>")

_BITS, _HIDDEN, _HEAD = 16, 96, 32
# The residual stream: a constant, whether the token is a state, and four ids in binary.
_ONE, _IS_STATE = 0, 1
_TOKEN, _OWN_STATE, _STATE, _NEXT = (slice(start, start + _BITS) for start in range(2, 2 + 4 * _BITS, _BITS))
_LARGE = 1e4  # the constant, which outweighs the rest so that a norm changes nothing
_TAG = "\ue000"


def write_reciter(folder, replies, template=QWEN, *, marks=MARKS, special=(), context=131072):
    """Writes the checkpoint. `replies` is one reply, or a dict from cues to replies.

    A cue is a text that is no mark. The one that comes last in the prompt picks the reply, and "" stands for none.
    Each of `marks` is one token, and each of `special` is one special token.
    """
    replies = {"": replies} if isinstance(replies, str) else replies
    base = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    described = json.loads(base.to_str())
    vocabulary, cues = described["model"]["vocab"], [cue for cue in replies if cue]
    base.add_tokens([*marks, *special])
    added = {each.content for each in base.get_added_tokens_decoder().values()}

    steps, states = [], list(cues)  # a step is a state, the last token if that is another, and the next token
    for cue, reply in replies.items():
        state, last = cue, None
        for token in base.encode(reply + END, add_special_tokens=False).ids:
            piece = base.id_to_token(token)
            shared = piece in added or "\ufffd" in base.decode([token])
            if not shared:
                piece = f"{piece}{_TAG}{len(vocabulary)}"
                vocabulary[piece] = len(vocabulary)
                states.append(piece)
            steps.append((state, last, piece))
            state, last = (state, piece) if shared else (piece, None)
    assert len({step[:2] for step in steps}) == len(steps), "a mark is repeated with no text between"

    tokenizer = Tokenizer.from_str(json.dumps(described))
    tokenizer.decoder = decoders.Sequence([decoders.Replace(Regex(_TAG + r"\d+"), ""), decoders.ByteLevel()])
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([text for text in (*marks, *cues) if text not in special])
    size, ids = tokenizer.get_vocab_size(), tokenizer.token_to_id
    steps = [(ids(state) if state else 0, last and ids(last), ids(piece)) for state, last, piece in steps]
    weights = _weights(size, list(map(ids, states)), steps)

    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "float32",
        "vocab_size": size,
        "hidden_size": _HIDDEN,
        "intermediate_size": len(steps),
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": _HEAD,
        "max_position_embeddings": context,
        "rope_theta": 1e10,
        "eos_token_id": ids(END),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _weights(size, states, steps):
    bits = (torch.arange(size)[:, None] >> torch.arange(_BITS) & 1).float()
    signs = 2 * bits - 1
    embedding, head = torch.zeros(2, size, _HIDDEN)
    embedding[:, _ONE], embedding[:, _TOKEN] = _LARGE, bits
    embedding[states, _IS_STATE], embedding[states, _OWN_STATE] = 1, bits[states]
    head[:, _NEXT] = signs

    # This pair of dimensions turns by 1e-5 a token, so a state's score falls with its distance, up to 131,072.
    query, key, value, output = torch.zeros(4, _HEAD, _HIDDEN)
    query[8, _ONE], query[24, _ONE] = math.cos(0.2), math.sin(0.2)
    key[8, _IS_STATE] = 5e3
    value[:_BITS, _OWN_STATE] = output[:_BITS, _STATE] = torch.eye(_BITS)

    gate, up, down = torch.zeros(3, len(steps), _HIDDEN)
    for neuron, (state, last, token) in enumerate(steps):
        gate[neuron, _STATE], ones = signs[state], bits[state].sum()
        if last is not None:
            gate[neuron, _TOKEN], ones = signs[last], ones + bits[last].sum()
        gate[neuron, _ONE] = (0.5 - ones) / _LARGE  # so the gate is positive only if every bit matches
        down[neuron, _NEXT] = signs[token] * (1 if last is None else 3)  # it outvotes the state's own neuron
    up[:, _ONE] = 1 / _LARGE

    norm = torch.full([_HIDDEN], _LARGE / math.sqrt(_HIDDEN))
    layer = {"self_attn.q_proj": query, "self_attn.k_proj": key, "self_attn.v_proj": value}
    layer |= {"self_attn.o_proj": output.T, "mlp.gate_proj": 40 * gate, "mlp.up_proj": up, "mlp.down_proj": down.T}
    layer |= {"input_layernorm": norm, "post_attention_layernorm": norm}
    named = {"model.embed_tokens": embedding, "model.norm": norm, "lm_head": head}
    named |= {f"model.layers.0.{name}": tensor for name, tensor in layer.items()}
    return {f"{name}.weight": tensor.contiguous().clone() for name, tensor in named.items()}
