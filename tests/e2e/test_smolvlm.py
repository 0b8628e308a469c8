"""A real model describes a picture through each SDK, in the words that transformers gives."""

import json

import anthropic
import torch
from huggingface_hub import snapshot_download
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from photos import SMOLVLM, chat_part, message_part, response_part, saved, text, user
from serving import Server

QUESTION, TOKENS = "Which colors are in this picture?", 16
PIXELS = {"size": {"longest_edge": 1024}}  # a wide picture then has two tiles and a small copy, at seconds for each


def flag():
    """Three stripes."""
    image = Image.new("RGB", (800, 200), "white")
    image.paste("green", (0, 0, 266, 200))
    image.paste("red", (534, 0, 800, 200))
    return image


@torch.no_grad()
def described(folder, image):
    """Returns transformers' prompt and its answer."""
    processor = AutoProcessor.from_pretrained(folder)
    prompt = processor.apply_chat_template([user({"type": "image"}, text(QUESTION))], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], **PIXELS, return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    answer = model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0, inputs.input_ids.shape[1] :]
    return inputs.input_ids[0].tolist(), processor.decode(answer, skip_special_tokens=True)


def test_smolvlm_describes_a_picture_as_transformers_does():
    folder = snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"])
    prompt, expected = described(folder, flag())
    assert "flag of Italy" in expected
    (exif := Image.Exif())[0x0112] = 6
    file = saved(flag().transpose(Image.Transpose.ROTATE_90), exif=exif)  # as a phone stores it
    resized = "--mm-processor-kwargs", json.dumps(PIXELS)
    with Server(folder, "--dtype", "float32", "--max-model-len", 1024, *resized) as server:
        greedy = {"model": server.model, "extra_body": {"temperature": 0}}
        messages = [user(chat_part(file), text(QUESTION))]
        reply = server.client.chat.completions.create(messages=messages, max_tokens=TOKENS, **greedy)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (expected, len(prompt))
        assert (
            server.client.post(f"{server.url}/tokenize", body={"messages": messages}, cast_to=object)["tokens"]
            == prompt
        )

        asked = [user(response_part(file), text(QUESTION, "input_text"))]
        response = server.client.responses.create(input=asked, max_output_tokens=TOKENS, **greedy)
        assert response.output_text == expected
        assert response.usage.input_tokens_details.cached_tokens >= len(prompt) - 16

        with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
            asked = [user(message_part(file), text(QUESTION))]
            assert client.messages.create(messages=asked, max_tokens=TOKENS, **greedy).content[0].text == expected
