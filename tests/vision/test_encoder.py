"""When the vision tower runs, what it holds up, and what becomes of its failures."""

import gc
import threading

import pytest
from msgspec.structs import replace

from shardline_core.messages import Cancel
from shardline_workers.vision.encoder import ImageEncoder
from shardline_workers.vision.tower import Tower
from towers import Prompt, SeeingReplica, picture

GREEDY = {"max_tokens": 4, "temperature": 0, "logprobs": 0}
LARGE, SMALL = picture(130, 75), picture(24, 24)


@pytest.fixture(scope="module")
def loaded(written):
    with SeeingReplica(written("qwen3_vl")) as replica:
        yield replica


@pytest.fixture
def replica(loaded):
    loaded.restart()
    return loaded


@pytest.fixture
def held(monkeypatch):
    """The large image takes as long as the test likes."""
    release, embed = threading.Event(), Tower.embed

    def slowly(self, data, gate, threads):
        while data == LARGE and not release.wait(0.001):
            gate.enter()
        return embed(self, data, gate, threads)

    monkeypatch.setattr(Tower, "embed", slowly)
    yield release
    release.set()


def towers_at_work():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tower")]


def test_an_image_is_embedded_once_for_any_prompts_and_places(replica):
    answers = [replica.submit(replica.prompt(lead, LARGE, 2, LARGE, 1), **GREEDY) for lead in (1, 2)]
    replica.finish()
    answers.append(replica.answer(replica.prompt(3, LARGE, 1), **GREEDY))
    assert [answer.finish for answer in answers] == ["length"] * 3
    assert replica.encoder.embedded == 1


def test_an_image_in_the_prefix_cache_needs_no_tower(replica):
    first = replica.answer(replica.prompt(3, LARGE, 40), **GREEDY)
    replica.encoder.flush()
    assert replica.encoder.nbytes == 0
    assert replica.answer(replica.prompt(3, LARGE, 40), **GREEDY) == first
    assert replica.encoder.embedded == 1


def test_two_images_of_one_size_share_no_block(replica):
    first, second = (replica.answer(replica.prompt(20, picture(60, 60, seed), 20), **GREEDY) for seed in (0, 1))
    assert second.cached_tokens == 16
    assert first.logprobs != second.logprobs


def test_embeddings_are_not_shared_between_cache_salts(replica):
    for salt in ("one", "other"):
        replica.answer(replica.prompt(3, SMALL, 1), cache_salt=salt, **GREEDY)
    assert replica.encoder.embedded == 2


def test_the_cache_keeps_to_its_size_however_many_images_wait(replica, monkeypatch):
    prompts = [replica.prompt(2, picture(60, 60, i), 1, picture(60, 60, (i + 1) % 5), 1) for i in range(5)]
    expected = [replica.answer(prompt, **GREEDY) for prompt in prompts]
    one = replica.encoder.nbytes // 5
    monkeypatch.setattr(ImageEncoder.__init__, "__defaults__", (one,))
    replica.restart(replace(replica.spec, step_tokens=16))
    answers = [replica.submit(prompt, **GREEDY) for prompt in prompts]
    while not replica.engine.idle:
        replica.step()
        assert replica.encoder.nbytes <= one
    assert answers == expected


def test_text_and_smaller_images_are_answered_while_a_tower_works(held, replica):
    slow = replica.submit(replica.prompt(3, LARGE, 1), **GREEDY)
    others = [replica.submit(range(3, 200), **GREEDY), replica.submit(replica.prompt(150, SMALL, 1), **GREEDY)]
    while not all(other.finish for other in others):
        replica.step()
    assert not slow.tokens
    held.set()
    replica.finish()
    assert [answer.finish for answer in (slow, *others)] == ["length"] * 3


@pytest.mark.parametrize("whole_engine", [False, True])
def test_dropping_a_request_or_its_engine_stops_its_tower(held, replica, whole_engine):
    replica.submit(replica.prompt(3, LARGE, 1), **GREEDY)
    while not (threads := towers_at_work()):
        replica.step()
    if whole_engine:
        replica.restart()
        gc.collect()
    else:
        replica.engine.handle(Cancel(max(replica.answers)))
    for thread in threads:
        thread.join()
    assert replica.engine.idle
    assert not replica.encoder.busy


@pytest.mark.parametrize(
    ("data", "why"),
    [(SMALL[:60], "ImageError: is damaged"), (picture(48, 24), "the vision tower gave 18 rows for 9 tokens")],
    ids=["damaged", "another size"],
)
def test_an_image_that_fails_ends_only_its_own_request(replica, data, why):
    tokens, (good, image) = replica.prompt(3, LARGE, 2, SMALL, 1)
    bad = replica.submit(Prompt(tokens, (good, replace(image, hash=b"other", data=data))), **GREEDY)
    assert replica.answer(Prompt(tokens, (good, image)), **GREEDY).finish == "length"
    assert bad.finish == "error"
    assert bad.error.startswith(f"image 2 could not be embedded: {why}")


@pytest.mark.parametrize("change", [{"start": 5}, {"end": 99}, {"width": 48}, {"start": -10}])
def test_an_image_that_does_not_match_its_placeholder_is_refused(replica, change):
    tokens, [image] = replica.prompt(3, SMALL, 1)
    answer = replica.answer(Prompt(tokens, (replace(image, **change),)), **GREEDY)
    assert "placeholder tokens of image 1" in answer.error


def test_a_placeholder_token_outside_an_image_is_text(replica):
    tokens, _ = replica.prompt(3, SMALL, 1)
    assert replica.answer(tokens, **GREEDY).finish == "length"
    assert replica.encoder.embedded == 0
