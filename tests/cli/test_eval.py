"""`shardline eval` against other makers' servers, and its statistics. tests/router has it against ours."""

import json
import math
import random

import pytest
from click.testing import CliRunner

from foreign import foreign_server
from shardline.eval.command import evaluate
from shardline.eval.estimates import least_divergence, paired_difference, wilson
from shardline.eval.perplexity import cut_text
from shardline.eval.runs import load_run
from shardline_core.errors import SetupError


def run(*arguments):
    return CliRunner().invoke(evaluate, list(map(str, arguments)), catch_exceptions=False).stdout


def completion(logprobs=None, prompt_tokens=9, **choice):
    return {"choices": [choice | {"logprobs": logprobs}], "usage": {"prompt_tokens": prompt_tokens}}


def as_content(top):
    entries = [{"token": token, "logprob": logprob} for token, logprob in top.items()]
    return {"content": [entries[0] | {"top_logprobs": entries}]}


def echoing(logprob, size):
    """A server with no /tokenize, whose tokens are `size` characters."""

    def answer(_, body):
        tokens = [body["prompt"][start : start + size] for start in range(0, len(body["prompt"]), size)] + ["!"]
        logprobs, tops = [None] + [logprob] * (len(tokens) - 1), [{token: logprob} for token in tokens]
        return completion({"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops}, len(tokens) - 1)

    return foreign_server(answer)


@pytest.fixture
def quiz(tmp_path):
    (path := tmp_path / "quiz.csv").write_text("One?,x,y,z,B\nTwo?,x,y,z,B\nThree?,x,y,z,C\n")
    return path


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text("abcdefgh" * 8)
    return path


@pytest.mark.parametrize(
    ("reply", "flags"),
    [
        (completion({"top_logprobs": [{"\n": -1, " B": -2, " A": -3, " D": -1.5}]}), []),
        (completion({"top_logprobs": [{"\u2581B": -2, "A": -1}]}), []),
        (completion(as_content({" the": -1, "B": -2, "C": -3})), []),  # and it cannot echo
        (completion(text=" B. y"), []),
        (completion(text=" Y, not x"), []),
        (completion(text="A good guess is B"), []),
        (completion(message={"content": "The answer is (B)"}), ["--chat", "--top-logprobs", 0]),
        (completion(as_content({"B": -1, " A": -2}), message={"content": "B"}), ["--chat"]),
    ],
)
def test_the_letter_is_found_in_each_shape_of_reply(quiz, reply, flags):
    with foreign_server(lambda *_: reply, ["/v1/chat/completions" if flags else "/v1/completions"]) as server:
        found = json.loads(run(quiz, "--url", server.url, "--json", *flags))
    assert (found["correct"], found["unanswered"], found["interval"]) == (2, 0, list(wilson(2, 3)))


def test_two_servers_are_compared_and_each_gets_only_its_own_key(quiz):
    def favouring(b, c):
        return lambda number, _: (
            completion({"top_logprobs": [{" B": math.log(b), " C": math.log(c)}]}) if number else 429
        )

    with foreign_server(favouring(0.2, 0.6)) as ours, foreign_server(favouring(0.5, 0.25)) as theirs:
        flags = [quiz, "--url", ours.url, "--api-key", "a-key", "--baseline", f"{theirs.url}/v1"]
        found, table = json.loads(run(*flags, "--json")), run(*flags)
    kl = 0.5 * math.log(0.5 / 0.2) + 0.25 * math.log(0.25 / 0.6) + 0.25 * math.log(0.25 / 0.2)
    assert (found["difference"], found["top1_agreement"], found["kl"]) == pytest.approx((-1 / 3, 0, kl))
    assert "-33.3 points" in table and "chance could explain" in table
    assert (ours.keys, theirs.keys) == ({"Bearer a-key"}, {None})


def test_with_no_tokenizer_a_text_is_cut_by_bytes_and_two_vocabularies_meet_in_bits_per_byte(text):
    with echoing(-math.log(2), 1) as ours, echoing(-math.log(16), 2) as theirs:
        found = json.loads(run(text, "--url", ours.url, "--baseline", theirs.url, "--window", 16, "--json"))
    assert (found["perplexity"], found["bits_per_byte"], found["tokens"]) == pytest.approx((2, 1, 60))
    assert (found["baseline"]["bits_per_byte"], found["difference"], found["kl"]) == (pytest.approx(2), None, None)


def test_each_window_starts_with_the_tokenizers_bos(text):
    def answer(_, body):
        if "add_special_tokens" in body:
            return {"tokens": [1] * body["add_special_tokens"] + list(body["prompt"].encode()), "max_model_len": 10}
        return completion({"tokens": ["x"] * 10, "token_logprobs": [None] + [-1] * 9})

    with foreign_server(answer, ["/tokenize", "/v1/completions"]) as server:
        assert "2.718" in run(text, "--url", server.url, "--limit", 2)
    assert [body["prompt"] for body in server.bodies if "echo" in body] == [[1, *b"abcdefgh"]] * 2


def test_what_would_give_a_wrong_figure_or_lose_a_file_is_refused(text, quiz, tmp_path):
    saved = tmp_path / "run.json"
    (other := tmp_path / "other.txt").write_text("another text")
    with echoing(-1, 1) as server, foreign_server(lambda *_: completion(as_content({"a": -1}))) as no_echo:
        run(text, "--url", server.url, "--save", saved)
        for flags, message in [
            ([text, "--url", no_echo.url], "needs a server that scores a whole prompt"),
            ([other, "--baseline", saved], "none of these prompts"),
            ([quiz, "--baseline", saved], "is of a text"),
            ([text, "--baseline", quiz], "not a run that --save wrote"),
            ([text, "--save", text], "is not a saved run"),
            ([text, quiz], "both texts and questions"),
            ([quiz, "--window", 64], "--window has no effect"),
            ([text, "--answers", "from-1"], "--answers has no effect"),
            ([quiz, "--baseline", ""], "--baseline is empty"),
            ([quiz, "--shots", 2], "need --examples"),
        ]:
            with pytest.raises(SetupError, match=message):
                run("--url", server.url, *flags)


def test_a_run_that_is_cut_short_keeps_what_it_scored_and_spares_the_whole_one(quiz, tmp_path, capsys):
    def failing(*numbers):
        return foreign_server(lambda number, _: 500 if number in numbers else completion(text=" B"))

    flags = [tmp_path, "--concurrency", 1, "--save", saved := tmp_path / "run.json"]  # among the questions
    with failing(1) as server:
        assert json.loads(run(*flags, "--url", server.url, "--json"))["questions"] == 3
    with failing(2, 3, 4) as server, pytest.raises(SetupError, match="answered 500"):
        evaluate.main([*map(str, flags), "--url", server.url], standalone_mode=False)
    assert "100.0%" in capsys.readouterr().out
    assert [len(load_run(file).items) for file in (saved, tmp_path / "run.partial.json")] == [3, 2]


def test_a_baseline_that_cannot_score_is_found_at_the_first_question(quiz):
    with foreign_server(lambda *_: completion(text=" B")) as ours, foreign_server(lambda *_: 400) as theirs:
        with pytest.raises(SetupError, match=theirs.url):
            run(quiz, "--url", ours.url, "--baseline", theirs.url, "--concurrency", 1)
        assert len(ours.bodies) <= 1


def test_pieces_of_a_text_fit_and_lose_nothing():
    draw = random.Random(0)
    for size in range(8, 40):
        text = "".join(draw.choices("ab é\n\U0001f600", k=200))
        pieces = list(cut_text(text, size))
        assert "".join(pieces) == text and all(0 < len(piece.encode()) <= size for piece in pieces)


def test_intervals_are_the_textbooks():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert paired_difference(10, 10, 98) == pytest.approx((-0.0898, 0.0898), abs=1e-4)


@pytest.mark.parametrize(("noise", "share"), [(0.05, 0.75), (0.5, 0.75), (5, 0.5)])
def test_kl_from_top_logprobs_is_never_above_the_true_one_and_finds_most_of_it(noise, share):
    def normalized(logits):
        total = math.log(sum(map(math.exp, logits)))
        return {str(token): logit - total for token, logit in enumerate(logits)}

    def listed(logprobs, actual):
        return dict(sorted(logprobs.items(), key=lambda pair: -pair[1])[:20]) | {actual: logprobs[actual]}

    draw, estimates, truths = random.Random(0), [], []
    for _ in range(50):
        logits, actual = [draw.gauss(0, 4) for _ in range(300)], str(draw.randrange(300))
        p, q = normalized(logits), normalized([logit + draw.gauss(0, noise) for logit in logits])
        truths.append(sum(math.exp(p[token]) * (p[token] - q[token]) for token in p))
        estimates.append(least_divergence(listed(p, actual), listed(q, actual), actual))
        assert estimates[-1] <= truths[-1] + 1e-5 and least_divergence(p, q) == pytest.approx(truths[-1], abs=1e-5)
    assert sum(estimates) > share * sum(truths)
