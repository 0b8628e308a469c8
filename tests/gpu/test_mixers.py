"""A few layers of each recurrent and latent family at a real model's width. Stand-ins take one family, as a toy."""

import pytest
import torch

from benchmarks.gpu.shapes import MIXER_MODELS, is_known, toy_of
from tests.gpu.test_replays import assert_deterministic_replays_have_the_bits_of_eager_steps
from tests.gpu.test_wide import assert_as_close_as_transformers

ON_GPU = torch.cuda.is_available()
LENGTHS = (2300, 600, 40) if ON_GPU else (3,)  # the first is past the number of positions that an indexer picks

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


@pytest.fixture(params=MIXER_MODELS if ON_GPU else ["LFM2-1.2B"])
def shape(request):
    if not is_known(real := MIXER_MODELS[request.param]):
        pytest.skip("this version of transformers lacks the family")
    return real if ON_GPU else toy_of(real)


def test_its_error_is_near_what_bfloat16_costs_transformers(tmp_path, gpu, shape, record_property):
    assert_as_close_as_transformers(tmp_path, gpu, shape, "none", record_property, LENGTHS)


if ON_GPU:  # the interpreter runs one program at a time, so no race can show

    def test_replays_keep_their_bits_and_match_eager_steps_with_no_dependent_launch(shape):
        assert_deterministic_replays_have_the_bits_of_eager_steps(shape)
