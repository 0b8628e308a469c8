"""The files that the benchmarks read and write."""

import csv

import msgspec
import pytest

from benchmarks.scores import OURS, Sample, Scores
from shardline.bench.prompts import Line, read_prompts
from shardline.bench.report.sheet import Sheet
from shardline_core.errors import SetupError

CLEAN = '{"prompt": "Caf\u00e9\u2028two"}\n{"prompt": [1, 2], "max_tokens": 3}\n'


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        ("\n" + CLEAN.replace("\n", "\n  \n")).encode(),
        CLEAN.replace("prompt", "Prompt").replace("max_tokens", "MaxTokens").encode(),
        CLEAN.replace("3}", '"3", "id": 7}').strip().encode(),
    ],
)
def test_prompts_are_read_however_they_were_saved(tmp_path, data):
    (path := tmp_path / "prompts.jsonl").write_bytes(data)
    assert read_prompts(path) == [Line("Caf\u00e9\u2028two"), Line([1, 2], 3)]


@pytest.mark.parametrize(
    "line",
    [
        b'{"prompt": "cut',
        b'{"text": "a"}',
        b'{"prompt": ""}',
        b'{"prompt": [-1]}',
        b'{"prompt": "a", "max_tokens": 0}',
        b'{"prompt": "a", "PROMPT": "b"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "caf\xe9"}',
        b"7",
    ],
)
def test_a_bad_prompt_is_refused_by_its_line(tmp_path, line):
    (path := tmp_path / "prompts.jsonl").write_bytes(b'{"prompt": "a"}\r\n\r\n' + line)
    with pytest.raises(SetupError, match="line 3"):
        read_prompts(path)


class Row(msgspec.Struct):
    label: str
    value: float


def test_a_sheet_keeps_one_header_even_after_a_spreadsheet_saved_it(tmp_path):
    Sheet(path := tmp_path / "new" / "out.csv", Row).append(Row("a", 1))
    path.write_text(path.read_text().strip(), encoding="utf-8-sig")
    Sheet(path, Row).append(Row("b", 2))
    assert path.read_text("utf-8-sig").splitlines() == ["label,value", "a,1", "b,2"]


def test_a_sheet_from_before_the_last_column_keeps_its_own_columns(tmp_path):
    class Wider(Row):
        kv_dtype: str = "auto"

    Sheet(path := tmp_path / "out.csv", Row).append(Row("a", 1))
    Sheet(path, Wider).append(Wider("b", 2))
    assert path.read_text().splitlines() == ["label,value", "a,1", "b,2"]


def test_a_sheet_leaves_a_file_with_other_columns_alone(tmp_path):
    (path := tmp_path / "out.csv").write_text("label,cost\na,1\n")
    with pytest.raises(SetupError, match="other columns"):
        Sheet(path, Row)
    assert path.read_text() == "label,cost\na,1\n"


@pytest.mark.parametrize("label", ["=1+1", "+1", "-fa on", "@SUM(A1)", " =1", "\t=1", "'quoted"])
def test_text_is_never_a_formula_and_reads_back_the_same(tmp_path, label):
    (sheet := Sheet(path := tmp_path / "out.csv", Row)).append(Row(label, -1.5))
    assert list(csv.reader(path.read_text().splitlines()))[1] == [f"'{label}", "-1.5"]
    assert sheet.read() == [Row(label, -1.5)]


def samples(started, column, speeds):
    same = {"started": started, "machine": "a CPU", "model": "m", "label": "", "row": "int8", "column": column}
    return [
        Sample(**same, round=number, server=server, tokens_per_second=speed)
        for server, each in speeds.items()
        for number, speed in enumerate(each)
    ]


def test_each_column_is_held_against_the_peer_s_best_in_the_latest_whole_comparison(tmp_path):
    sheet = Sheet(tmp_path / "out.csv", Sample)
    for sample in [
        *samples("monday", "deep prefill", {OURS: [1], "on": [1000]}),
        *samples("tuesday", "deep prefill", {OURS: [300, 400, 9000], "on": [200], "off": [100]}),
        *samples("tuesday", "deep decode", {OURS: [30], "on": [10], "off": [20]}),
        *samples("cut off", "deep decode", {OURS: [99]}),
    ]:
        sheet.append(sample)
    scores = Scores(sheet.read())
    assert {column: (cell.ratio, cell.best_peer) for (_, column), cell in scores.cells.items()} == {
        "deep prefill": (2, "on"),
        "deep decode": (1.5, "off"),
    }
    scores.plot(plot := tmp_path / "out.png")
    assert plot.read_bytes().startswith(b"\x89PNG")
