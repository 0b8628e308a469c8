"""The three chat APIs on a real server."""

from concurrent.futures import ThreadPoolExecutor

import anthropic

from serving import Server

TOKENS = 1000


def test_every_api_gives_the_same_tokens_streamed_or_not_and_when_a_rank_is_killed(long_model):
    with Server(long_model, "--kv-cache-tokens", 8192, "--threads", 1) as server:
        client, messages = server.client, anthropic.Anthropic(base_url=server.url, api_key="none").messages
        [rank] = server.ranks()
        turns = [{"role": "user", "content": "Tell me a story."}]
        asked = {"model": server.model, "extra_body": {"seed": 3, "ignore_eos": True}}
        chat = asked | {"messages": turns, "max_tokens": TOKENS}
        response = asked | {"input": turns, "max_output_tokens": TOKENS}

        with ThreadPoolExecutor() as pool:
            plain = [
                pool.submit(lambda: client.chat.completions.create(**chat).choices[0].message.content),
                pool.submit(lambda: client.responses.create(**response).output_text),
                pool.submit(lambda: messages.create(**chat).content[0].text),
            ]
        # A stream opens with its first token, and the tiny model needs far longer for the rest than the kill does.
        chunks = client.chat.completions.create(**chat, stream=True)
        events = client.responses.create(**response, stream=True)
        blocks = messages.create(**chat, stream=True)
        rank.kill()
        streamed = [
            "".join(chunk.choices[0].delta.content for chunk in chunks),
            "".join(event.delta for event in events if event.type == "response.output_text.delta"),
            "".join(event.delta.text for event in blocks if event.type == "content_block_delta"),
        ]
        [text] = {*streamed, *(each.result() for each in plain)}
        assert len(text) > TOKENS
        assert server.status()["failovers"] == 3
