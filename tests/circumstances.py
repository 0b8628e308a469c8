"""Puts one request through all that can happen to it on a replica."""

from random import Random

from msgspec.structs import replace

GREEDY = {"temperature": 0, "logprobs": 3}
SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 5, "logprobs": 3, "frequency_penalty": 0.3}
SEEDED |= {"repetition_penalty": 1.1}


def tokens(count, seed):
    return Random(seed).choices(range(3, 300), k=count)


def check_every_circumstance(replica, prompt, sampling, expected):
    cached = (len(prompt) - 1) // 16 * 16
    replica.restart()
    alone, again = replica.answer(prompt, **sampling), replica.answer(prompt, **sampling)
    assert (alone.cached_tokens, again.cached_tokens) == (0, cached)
    assert alone == again == expected

    replica.restart()
    others = [replica.submit(tokens(3 + i, i), max_tokens=6 + i, seed=i) for i in range(6)]
    replica.step()
    crowded = replica.submit(prompt, **sampling)
    others += [replica.submit(tokens(3 + i, i), max_tokens=6 + i, seed=i) for i in range(6, 12)]
    most = 0
    while not replica.engine.idle:
        replica.step()
        most = max(most, replica.report.load.running)
    assert most >= 8
    assert [other.finish for other in others] == ["length"] * 12
    assert crowded == expected

    # An older sequence grows until it has taken every block, so ours loses its KV and must recompute it.
    room = -(-(len(prompt) + sampling["max_tokens"]) // 16) * 16
    replica.restart(replace(replica.spec, kv_cache_tokens=room))
    replica.submit(tokens(4, 99), max_tokens=min(room - 4, 50))
    preempted = replica.submit(prompt, **sampling)
    replica.step()
    while not replica.engine.idle and not replica.report.load.preemptions:
        replica.step()
    assert replica.report.load.preemptions
    assert 0 < len(preempted.tokens) < sampling["max_tokens"]
    replica.finish()
    assert preempted == expected
