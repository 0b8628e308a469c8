from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from shardline_core.messages import Logprobs, Output, Sampling
from shardline_router.processing.input import TokenizedPrompt
from shardline_router.processing.output import OutputProcessor
from shardline_router.processing.request import Shown
from shardline_router.processing.scores import PromptScores, Spool
from shardline_router.processing.tools.stops import StopFilter

quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)
# Both tokenizers keep their special tokens and single bytes here, so these are rich in broken UTF-8.
token_lists = st.lists(st.integers(0, 320), min_size=1, max_size=40)
words = st.text("ab é🙂", min_size=1, max_size=4)


def process(tokenizer, tokens, *, group=1, stop=(), finish="length", shown=(), **sampling):
    """Feeds the tokens in groups, until the choice finishes."""
    prompt = TokenizedPrompt(
        [1], Sampling(max_tokens=len(tokens), logprobs=0, **sampling), shown=Shown(**dict.fromkeys(shown, True))
    )
    processor, deltas = OutputProcessor(0, prompt, tuple(stop), tokenizer.vocabulary), []
    for start in range(0, len(tokens), group):
        part, last = tokens[start : start + group], start + group >= len(tokens)
        logprobs = [Logprobs(-float(token), []) for token in part]
        deltas.append(processor.advance(Output(1, part, logprobs, finish=finish if last else None)))
        if processor.finished:
            return deltas
    raise AssertionError("the choice never finished")


def text_of(deltas):
    return "".join(delta.text for delta in deltas)


def scored_of(deltas):
    return [token for delta in deltas for token in delta.scored]


def reply_bytes(tokenizer, tokens):
    return b"".join(map(tokenizer.vocabulary.reply_bytes, tokens))


@quick
@given(token_lists)
def test_streamed_text_is_the_bytes_decoded_at_once(tokenizer, tokens):
    assert text_of(process(tokenizer, tokens)) == reply_bytes(tokenizer, tokens).decode(errors="replace")


@quick
@given(token_lists)
def test_a_whole_token_is_found_at_its_offset(tokenizer, tokens):
    deltas = process(tokenizer, tokens)
    for scored in scored_of(deltas):
        piece = tokenizer.vocabulary.reply_bytes(scored.token).decode(errors="replace")
        if "\ufffd" not in piece:
            assert text_of(deltas).startswith(piece, scored.offset)


@quick
@given(token_lists, st.integers(2, 9), st.lists(st.text("ae \ufffd", min_size=1, max_size=2), max_size=2))
def test_grouping_of_tokens_changes_nothing(tokenizer, tokens, group, stop):
    single, grouped = (process(tokenizer, tokens, group=size, stop=stop) for size in (1, group))
    assert text_of(single) == text_of(grouped)
    assert scored_of(single) == scored_of(grouped)
    assert single[-1].finish == grouped[-1].finish


@quick
@given(st.lists(words, min_size=1, max_size=12).map("".join), st.lists(words, max_size=3), st.integers(0, 3))
def test_stop_strings_agree_with_searching_the_whole_text_after_each_token(tokenizer, text, stop, min_tokens):
    tokens = tokenizer.encode(text, False)
    expected = (reply_bytes(tokenizer, tokens).decode(), len(tokens), "length")
    for count in range(min_tokens + 1, len(tokens) + 1):
        before, now = (reply_bytes(tokenizer, tokens[:end]).decode(errors="ignore") for end in (count - 1, count))
        starts = [i for i in range(len(now)) for s in stop if now.startswith(s, i) and i + len(s) > len(before)]
        if starts:
            expected = (now[: min(starts)], count, "stop")
            break
    deltas = process(tokenizer, tokens, stop=stop, min_tokens=min_tokens)
    assert (text_of(deltas), len(scored_of(deltas)), deltas[-1].finish) == expected


def test_text_is_held_only_while_it_might_be_a_stop_string():
    stops = StopFilter(("END",))
    assert [stops.feed(piece) for piece in ("the E", "N", "EMY ", "EN", "D now")] == ["the ", "", "ENEMY ", "", ""]
    assert stops.matched == "END"


def test_what_is_held_does_not_grow_with_the_reply():
    stops = StopFilter(("aaab",))
    assert sum(len(stops.feed("a")) for _ in range(1000)) == 997


def test_a_continuation_keeps_its_leading_space(tokenizer):
    assert text_of(process(tokenizer, tokenizer.encode("the cat", False)[1:])) == " cat"


def test_a_stop_token_is_counted_but_not_shown(tokenizer):
    tokens = tokenizer.encode("the cat", False)
    deltas = process(tokenizer, tokens, finish="stop", stop_tokens=(tokens[-1],))
    assert (text_of(deltas).strip(), len(scored_of(deltas)), deltas[-1].finish) == ("the", 2, "stop")


def test_stops_and_special_tokens_are_shown_on_request(byte_level):
    tokens = byte_level.encode("a<|im_start|> cat sat", False)
    assert text_of(process(byte_level, tokens, stop=["ca"], shown=["stop"])) == "a ca"
    assert text_of(process(byte_level, tokens, stop_tokens=tokens[-1:], shown=["stop"])) == "a cat sat"
    assert text_of(process(byte_level, tokens, stop=[" s"], shown=["special_tokens"])) == "a<|im_start|> cat"


def test_a_prompt_scored_in_chunks_is_echoed_once_with_its_first_token_unscored(sentencepiece):
    tokens, echo = sentencepiece.encode_with_offsets("the cat")
    prompt = TokenizedPrompt(tokens, Sampling(max_tokens=1, logprobs=0, score_prompt=True), echo)
    prompt = replace(prompt, scores=PromptScores(Spool(), tokens, echo.offsets))
    processor = OutputProcessor(0, prompt, ("the cat",), sentencepiece.vocabulary)
    first, second, third = (Logprobs(-value, []) for value in (1.0, 2.0, 3.0))
    assert processor.advance(Output(1, prompt_logprobs=[first], cached_tokens=0)) is None
    delta = processor.advance(Output(1, [tokens[2]], [third], [second], finish="length"))
    assert (delta.text, delta.finish) == ("the cat cat", "length")
    scored = [*prompt.scores.scores, *delta.scored]
    assert [(each.offset, each.logprobs) for each in scored] == [(0, None), (0, first), (3, second), (7, third)]
