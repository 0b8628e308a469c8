"""Prints a run's figures, beside its baseline's."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict

from shardline.bench.remote.connection import message
from shardline.bench.report.table import Table
from shardline.eval.estimates import Interval
from shardline.eval.results import Accuracy, Comparison, Perplexity, by_subject, compare_answers, compare_passages
from shardline.eval.runs import EvalRun

NAMES = ("this run", "baseline")


def report(run: EvalRun, baseline: EvalRun | None, as_json: bool) -> None:
    """Prints a run's results. A baseline must have the same items in the same order."""
    runs, comparison = [run, baseline] if baseline else [run], None
    if baseline and run.answers:
        comparison = compare_answers(run.answers, baseline.answers)
    elif baseline:
        comparison = compare_passages(run.passages, baseline.passages)
    if as_json:
        document = _figures(run) | {"method": run.method}
        if baseline and comparison:
            document |= {"baseline": _figures(baseline)} | asdict(comparison)
        print(msgspec.json.format(msgspec.json.encode(document).decode()))
        return
    title = "\n".join(
        f"{name.capitalize()}: " * bool(baseline) + message(f"{each.model} at {each.url}") + _version(each)
        for name, each in zip(NAMES, runs, strict=False)
    )
    (_accuracy_table if run.answers else _perplexity_table)(title, runs).print()
    if comparison:
        print(*_compared(comparison, bool(run.answers)), sep="\n")


def _figures(run: EvalRun) -> dict[str, Any]:
    about = {"url": run.url, "model": run.model, "version": run.version, "time": run.time}
    if answers := run.answers:
        return about | asdict(Accuracy.of(answers)) | {"subjects": by_subject(answers)}
    return about | asdict(Perplexity.of(run.passages))


def _version(run: EvalRun) -> str:
    return f" ({message(run.version)})" if run.version else ""


def _perplexity_table(title: str, runs: Sequence[EvalRun]) -> Table:
    method, rows = runs[0].method, []
    for name, run in zip(NAMES, runs, strict=False):
        found = Perplexity.of(run.passages)
        rows.append([name, f"{found.perplexity:,.3f}", _span(found.interval, "{:,.3f}".format), f"{found.tokens:,}"])
        rows[-1] += [f"{found.bits_per_byte or 0:.4f}"] * (method.cut == "bytes")
    title += f"\n{len(runs[0].items):,} window(s) of up to {method.window:,} {method.cut}"
    return Table(title, ["", "perplexity", "95% interval", "tokens", "bits per byte"][: len(rows[0])], rows)


def _accuracy_table(title: str, runs: Sequence[EvalRun]) -> Table:
    scores = [{"all": Accuracy.of(run.answers)} for run in runs]
    if len(by_subject(runs[0].answers)) > 1:
        scores = [
            {f"{message(subject) or 'no subject'} ": each for subject, each in by_subject(run.answers).items()} | whole
            for run, whole in zip(runs, scores, strict=True)
        ]
    rows = []
    for name, ours in scores[0].items():
        rows.append([name, f"{ours.questions:,}"])
        for found in (each[name] for each in scores if name in each):
            rows[-1] += [f"{found.accuracy:.1%}", _span(found.interval, "{:.1%}".format)]
    title += f"\n{runs[0].method.shots or 0} shot(s)" + ", through chat" * runs[0].method.chat
    for name, each in zip(NAMES, scores, strict=False):
        if unanswered := each["all"].unanswered:
            title += f"; {name} named no choice for {unanswered:,} question(s), which count as wrong"
    headers = ["subject", "questions", "accuracy", "95% interval", "baseline", "95% interval"]
    return Table(title, headers[: 2 + 2 * len(runs)], rows)


def _compared(found: Comparison, of_answers: bool) -> list[str]:
    if found.difference is None:
        return ["The tokenizers differ, so only the bits per byte can be compared."]
    spell: Callable[[float], str] = (lambda share: f"{100 * share:+.1f}") if of_answers else "{:+,.3f}".format
    span = found.difference_interval
    verdict = ", which chance could explain" if span and span[0] <= 0 <= span[1] and found.difference else ""
    unit = " points" if of_answers else ""
    lines = [f"Difference:       {spell(found.difference)}{unit} (95% interval {_span(span, spell)}){verdict}"]
    if found.top1_agreement is not None:
        lines.append(f"Top-1 agreement:  {found.top1_agreement:.1%}")
    if found.kl is None:
        return [*lines, "KL:               unknown, as it needs top logprobs from both servers, and one tokenizer"]
    return [
        *lines,
        f"KL:               {found.kl:.5f} nats (p99 {found.kl_p99:.4f}) at {found.kl_positions:,} positions; "
        f"a lower bound, from tokens with {found.kl_coverage:.0%} of the mass",
    ]


def _span(interval: Interval | None, spell: Callable[[float], str]) -> str:
    return " to ".join(map(spell, interval)) if interval else "-"
