"""--mm-processor-kwargs changes the size at which the router and the tower both take an image."""

import pytest

from shardline_cluster.model.resolve import resolve_model
from shardline_core.errors import SetupError
from shardline_core.settings import ModelSettings
from towers import IMAGE, Oracle, SeeingReplica, picture


def rule(folder, changes):
    return resolve_model(ModelSettings(model=str(folder), mm_processor_kwargs=changes)).images


@pytest.mark.parametrize(
    ("family", "changes", "theirs", "rows"),
    [
        ("qwen3_vl", {"max_pixels": 1000}, {}, 15),
        ("qwen3_vl", {"size": {"longest_edge": 1000}}, {"max_pixels": 1000}, 15),  # the file's max_pixels yields
        ("qwen3_vl", {"max_pixels": 200}, {"max_pixels": 200, "min_pixels": 200}, 2),
        ("gemma4", {"max_soft_tokens": 140}, {}, 120),
        ("idefics3", {"size": {"longest_edge": 72}}, {}, 45),
        ("idefics3", {"do_image_splitting": False}, {}, 9),
    ],
)
def test_an_image_is_read_as_by_transformers_with_those_settings(written, family, changes, theirs, rows):
    replica = SeeingReplica(written(family), mm_processor_kwargs=changes)
    prompt = replica.prompt(3, picture(130, 75), 2)
    assert prompt.tokens.count(IMAGE) == rows
    expected = Oracle(written(family), **theirs or changes).logprobs(prompt)
    assert replica.score(prompt) == pytest.approx(expected, abs=2e-4)


def test_another_familys_setting_is_skipped_with_a_warning(written, caplog):
    assert rule(written("gemma4"), {"max_pixels": 1000}) == rule(written("gemma4"), {})
    assert "Ignoring --mm-processor-kwargs' max_pixels" in caplog.text


@pytest.mark.parametrize(
    ("family", "changes", "why"),
    [
        ("qwen3_vl", {"max_pixel": 1000}, "'max_pixel', and takes only .*max_pixels"),
        ("qwen3_vl", {"max_pixels": "1000"}, "must be a whole number"),
        ("qwen3_vl", {"max_pixels": 0}, "must be a whole number"),
        ("qwen3_vl", {"min_pixels": 10000}, "least size above the greatest"),
        ("idefics3", {"size": 512}, "must be an object"),
        ("idefics3", {"size": {"height": 512}}, "must be an object"),
        ("idefics3", {"do_image_splitting": "no"}, "must be true or false"),
        ("gemma4", {"max_soft_tokens": 100}, "must be one of"),
    ],
)
def test_a_bad_setting_stops_the_start(written, family, changes, why):
    with pytest.raises(SetupError, match=f"--mm-processor-kwargs .*{why}"):
        rule(written(family), changes)
