"""The router's placeholder rules against transformers' processors, at the real models' settings."""

from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from transformers.models.gemma3.processing_gemma3 import Gemma3Processor
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from shardline_core.placeholders import BudgetRule, FixedRule, GridRule, TileRule

EDGES = [1, 2, 14, 27, 28, 42, 48, 224, 511, 512, 513, 640, 768, 1024, 1080, 1536, 2048, 3024, 4032, 8000]
RANDOM = Random(0)
SIZES = [(w, h) for w in EDGES for h in EDGES] + [
    (RANDOM.randint(1, 5000), RANDOM.randint(1, 5000)) for _ in range(3000)
]


@pytest.mark.parametrize(("square", "least", "most"), [(28, 3136, 12845056), (32, 65536, 16777216), (28, 3136, 200704)])
def test_qwens_grid(square, least, most):
    rule = GridRule(token=0, marker="x", square=square, min_pixels=least, max_pixels=most)
    for width, height in SIZES:
        try:
            down, across = (side // square for side in smart_resize(height, width, square, least, most))
        except ValueError:
            with pytest.raises(ValueError, match=f"{width} by {height} pixels"):
                rule.expand(width, height)
        else:
            assert rule.expand(width, height) == ("x" * down * across, down * across, across)


@pytest.mark.parametrize("rows", [70, 280, 1120])
def test_gemma_4s_budget(rows):
    rule = BudgetRule(token=0, marker="x", square=48, rows=rows, start_text="(", end_text=")")
    for width, height in SIZES:
        down, across = (side // 48 for side in get_aspect_ratio_preserving_size(height, width, 16, rows * 9, 3))
        assert rule.expand(width, height) == (f"({'x' * down * across})", down * across, 0)


def test_gemma_3s_text(monkeypatch):
    monkeypatch.setattr(Gemma3Processor.__base__, "__init__", lambda *_, **__: None)
    tokenizer = SimpleNamespace(boi_token_id=0, boi_token="(", image_token="x", eoi_token=")")
    expected = Gemma3Processor(None, tokenizer).replace_image_token({"num_crops": [0]}, 0)
    assert FixedRule(token=0, marker="(", rows=256, row_text="x", end_text=")").expand(3, 4).text == expected


@pytest.mark.parametrize(("edge", "tile"), [(2048, 512), (1536, 384), (512, 512), (1000, 364), (5000, 512), (0, 512)])
def test_smolvlms_tiles(monkeypatch, edge, tile):
    def blank(self, image, size, **_):
        return np.broadcast_to(np.uint8(0), (3, size.height, size.width))

    monkeypatch.setattr(Idefics3ImageProcessorPil.__base__, "resize", blank)  # only the sizes matter
    sizes = {"size": {"longest_edge": edge or tile}, "max_image_size": {"longest_edge": tile}}
    pixels = Idefics3ImageProcessorPil(do_image_splitting=bool(edge), **sizes)
    options = dict.fromkeys(("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", "do_pad"))
    options |= {"do_resize": True, "resample": None, "return_row_col_info": True, "return_tensors": None}
    options |= {name: getattr(pixels, name) for name in ("size", "max_image_size", "do_image_splitting")}
    texts = SimpleNamespace(fake_image_token="|", global_image_tag="*", image_token="x", image_seq_len=3)
    rule = TileRule(token=0, marker="x", edge=edge, tile=tile, tile_rows=3, fence_text="|", whole_text="*")
    for width, height in SIZES:
        inputs = pixels._preprocess([[blank(None, None, SimpleNamespace(width=width, height=height))]], **options)
        expected = Idefics3Processor.replace_image_token(texts, inputs, 0)
        assert rule.expand(width, height) == (expected, expected.count("x"), 0)
