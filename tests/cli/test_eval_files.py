"""Files of questions, as people save them."""

import json

import pytest

from shardline.eval.choice import ask
from shardline.eval.perplexity import read_passage
from shardline.eval.questions import Question, read_questions
from shardline.eval.settings import Method
from shardline_core.errors import SetupError

QUESTIONS = [
    Question('Is "café"; a word, or\nnot?', ("yes", "no", "None"), 0),
    Question("2 + 2?", ("3", "1,5", "4"), 2),
]
BARE = '"Is ""café""; a word, or\nnot?",yes,no,None,A\n2 + 2?,3,"1,5",4,C\n'
HEADED = "question,A,B,C,answer\n" + BARE
SEMICOLONS = '"Is ""café""; a word, or\nnot?";yes;no;None;a\n2 + 2?;3;1,5;4;c\n'
RECORDS = [{"question": each.text, "choices": each.choices, "answer": each.answer} for each in QUESTIONS]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.csv", BARE),
        ("Q.CSV", HEADED.replace("\n", "\r\n").encode("utf-8-sig")),
        ("q.csv", HEADED.replace("\n", "\r").encode("utf-16")),
        ("q.csv", SEMICOLONS),
        ("q.csv", BARE.replace("é", "e\u0301")),
        ("q.csv", "sep=;\n" + SEMICOLONS),
        ("q.csv", "Quiz;;;;\n;;;;\n Question ;Option 1;Option 2;Option 3;Correct Answer;;\n\n" + SEMICOLONS + ";;;;"),
        ("q.tsv", 'ID\tANSWER\tQUESTION\ta\tb\tc\td\n1\t(A)\t"Is ""café""; a word, or\nnot?"\tyes\tno\tNone\t\n'
         "2\tC.\t2 + 2?\t3\t1,5\t4\n"),
        ("q.csv", 'question,choices,answer\n"Is ""café""; a word, or\nnot?","[\'yes\', \'no\', \'None\']",0\n'
         '2 + 2?,"[3, ""1,5"", 4]",2\n'),
        ("q.csv", 'question,choices,answer\n"Is ""café""; a word, or\nnot?","[\'yes\' ""no""\n \'None\']",0\n'
         "2 + 2?,\"['3' '1,5' '4']\",2\n"),
        ("q.csv", "0," + BARE.replace("A\n", "A\n1,")),
        ("q.csv", "q-7," + BARE.replace("A\n", "A\nq-9,")),
        ("q.csv", HEADED.replace("A\n", "A\nQuestion,a,b,c,Answer\n")),
        ("q.jsonl", lines({"question": q.text, "choices": {"text": q.choices, "label": labels},
                           "answerKey": labels[q.answer]}
                          for q, labels in zip(QUESTIONS, [["1", "2", "3"], ["A", "B", "C"]], strict=True))),
        ("q.jsonl", lines(RECORDS)),
        ("q.jsonl", ("\n" + lines(RECORDS).replace("\n", "\r\n \r\n").replace("answer", "Answer")).encode("utf-8-sig")),
        ("q.json", json.dumps(RECORDS, indent=2)),
        ("q.jsonl", lines(row | {"answer": row["choices"][row["answer"]].upper()} for row in RECORDS)),
        ("q.jsonl", lines({"input": q.text, **dict(zip("ABC", q.choices, strict=True)), "target": "ABC"[q.answer]}
                          for q in QUESTIONS)),
    ],
)  # fmt: skip
def test_questions_are_read_however_they_were_saved(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert read_questions(path) == QUESTIONS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", BARE + "\nWhy, then?,a,b,c,A\n", "line 5: it has 6 cell"),
        ("q.csv", HEADED + "Why, then?,a,b,c,A\n", "line 5: it has 6 cell"),
        ("q.csv", HEADED + "Why?,a,b,c,D\n", "line 5: its answer 'D' names none of its 3"),
        ("q.csv", HEADED + "Why?,a,b,c\n", "line 5: it has no answer"),
        ("q.csv", HEADED + "Why?,a,,c,A\n", "line 5: its choice B is empty"),
        ("q.csv", HEADED + '"Why?,a,b,c,A\nHow?,a,b,c,A\n', "line 5: its quotes"),
        ("q.csv", HEADED.encode("latin-1"), "line 2: it is not UTF-8"),
        ("q.csv", "question,A,B,answer\n1 + 0?,1,0,1\n", "line 2: .* may be a choice's text or its place"),
        ("q.csv", "question,A,B,answer\nWhy?,x,y,1\nHow?,x,y,2\n", "line 3: .* --answers from-1"),
        ("q.csv", "question,A,B,answer\n", "has no questions"),
        ("q.csv", "Frage,A,B,C,Antwort\n" + BARE, "line 1: .* If that line is a header"),
        ("q.jsonl", lines([{"prompt": "Answer.", "input": "Why?", "A": 1, "B": 2, "answer": 0}]), "prompt or input"),
        ("q.csv", "Just some words\n", "line 1: it is neither"),
        ("q.jsonl", lines(RECORDS) + '\n{"question": "cut', "line 4: it is not one whole JSON"),
        ("q.jsonl", lines([*RECORDS, RECORDS[0] | {"answer": 3}]), "line 3: .* which are 0 to 2"),
        ("q.jsonl", lines([RECORDS[0] | {"question": "\ud800"}]), "line 1: .* surrogate"),
        ("q.jsonl", lines(RECORDS) + "[" * 100_000, "line 3: it is nested"),
        ("q.json", '[\n{"question": "a", "choices": ["b"], "answer": 0}\n]', "line 2: it has 1 choice"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_question_is_refused_by_its_line(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(SetupError, match=message):
        read_questions(path)


@pytest.mark.parametrize("saved", ["{}", "\ufeff\r\n \r\n{}", "{}\n\n", "{}   "])
def test_blank_lines_around_a_text_are_not_scored(tmp_path, saved):
    text = "  One.\n\nTwo. \n"
    (path := tmp_path / "text.txt").write_bytes(saved.format(text.replace("\n", "\r\n")).encode())
    assert read_passage(path) == text


def test_numbers_count_from_one_when_told_to(tmp_path):
    (path := tmp_path / "q.jsonl").write_text(lines(row | {"answer": row["answer"] + 1} for row in RECORDS))
    assert read_questions(path, "from-1") == QUESTIONS


def test_a_limit_is_spread_over_a_folders_subjects_and_shots_come_from_the_same_one(tmp_path):
    for subject in ("art_history", "law"):
        (tmp_path / f"{subject}_test.csv").write_text("".join(f"{subject[0]}{n}?,x,y,B\n" for n in range(3)))
    questions = read_questions(tmp_path)
    asked = ask(questions, questions, Method(limit=3, shots=1))
    assert [each.question.text for each in asked] == ["a0?", "l0?", "a1?"]
    assert asked[1].prompt == (
        "The following are multiple choice questions (with answers) about law.\n\n"
        "l1?\nA. x\nB. y\nAnswer: B\n\nl0?\nA. x\nB. y\nAnswer:"
    )


@pytest.mark.parametrize("name", ["passage", "Context", "article"])
def test_a_passage_goes_before_its_question(tmp_path, name):
    (path := tmp_path / "q.jsonl").write_text(lines([RECORDS[1] | {name: "On sums."}, RECORDS[1] | {name: ""}]))
    assert [each.text for each in read_questions(path)] == ["On sums.\n\n2 + 2?", "2 + 2?"]


def test_a_question_that_only_looks_like_an_id_is_kept(tmp_path):
    (path := tmp_path / "q.csv").write_text("Q1,one way,two ways,none,A\nQ2,x,y,z,B\n")
    assert [each.text for each in read_questions(path)] == ["Q1", "Q2"]


def test_examples_on_another_subject_get_a_warning(caplog):
    ask([Question("Why?", ("x", "y"), 0, "law")], [Question("How?", ("x", "y"), 0, "art")], Method(shots=1))
    assert "nothing on 1 subject(s), such as 'law'" in caplog.text
