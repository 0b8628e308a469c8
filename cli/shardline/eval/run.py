"""Runs `shardline eval`: reads the files, scores them on each server, and reports."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import uvloop
from msgspec import structs

from shardline.bench.report.sheet import timestamp
from shardline.eval.choice import PromptedQuestion, ask
from shardline.eval.perplexity import Window, cut_windows, read_passage
from shardline.eval.questions import holds_questions, read_questions
from shardline.eval.report import report
from shardline.eval.runs import Answer, EvalRun, Passage, check_target, load_run, save_run
from shardline.eval.scorer import BaselineScorer, Scorer
from shardline.eval.settings import EvalSettings, Method
from shardline_core.errors import SetupError

log = logging.getLogger("shardline")

ADDRESS = re.compile(r"(?i)https?://.*|[^/]+:[0-9]+(/.*)?")
SHOTS = 5
LOG_SECONDS = 10


@dataclass
class Scoring:
    """Sends the same items to one or two servers, and keeps their answers however the run ends."""

    servers: Sequence[Scorer]
    method: Method
    items: Sequence[PromptedQuestion | Window] = ()
    scored: dict[int, list[Passage | Answer]] = field(default_factory=dict)  # by item, and then by server

    async def score(self, concurrency: int) -> None:
        """Scores each item on all servers together, so a server that cannot score fails at the first item."""
        waiting, logged = enumerate(self.items), time.monotonic()

        async def work() -> None:
            nonlocal logged
            for index, item in waiting:
                replies: list[asyncio.Task[Passage | Answer]]
                replies = [tasks.create_task(item.score(server)) for server in self.servers]
                self.scored[index] = [await reply for reply in replies]
                if time.monotonic() > logged + LOG_SECONDS:
                    logged = time.monotonic()
                    log.info("Scored %d of %d", len(self.scored), len(self.items))

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(concurrency, len(self.items))):
                    tasks.create_task(work())
        except* SetupError as errors:
            raise errors.exceptions[0] from None

    @property
    def runs(self) -> list[EvalRun]:
        """Each server's run, with the items that all servers have scored."""
        return [
            EvalRun(
                format="shardline-eval-1",
                time=timestamp(),
                url=server.url,
                model=server.model,
                version=server.version,
                method=self.method,
                items=[self.scored[index][place] for index in sorted(self.scored)],
            )
            for place, server in enumerate(self.servers)
        ]


def run_eval(files: Sequence[Path], settings: EvalSettings, method: Method, typed: Collection[str]) -> None:
    """Runs an evaluation. `typed` names the fields of `method` that the user set."""
    of_questions = _check_flags(files, settings, typed)
    servers, saved = [Scorer(settings.url, settings.model, settings.api_key, settings.timeout)], None
    if settings.baseline and ADDRESS.fullmatch(settings.baseline):
        key = settings.baseline_api_key
        servers.append(BaselineScorer(settings.baseline, settings.baseline_model, key, settings.timeout))
    elif settings.baseline:
        saved = load_run(Path(settings.baseline))
        method = _inherit(saved, method, typed, of_questions)
    if settings.save:
        check_target(Path(settings.save))

    if of_questions:
        method, texts = _with_shots(method, settings.examples), []
        examples = read_questions(Path(settings.examples), settings.answers) if settings.examples else []
        asked = ask([each for file in files for each in read_questions(file, settings.answers)], examples, method)
    else:
        texts, asked = list(map(read_passage, files)), []
        if not (settings.baseline or settings.save):
            method = structs.replace(method, top_logprobs=0)  # only a comparison reads them

    scoring = Scoring(servers, method)

    async def measure() -> None:
        async with contextlib.AsyncExitStack() as stack:
            for server in servers:
                await stack.enter_async_context(server)
            items: Sequence[PromptedQuestion | Window]
            items, scoring.method = await cut_windows(texts, servers, method) if texts else (asked, method)
            if not items:
                raise SetupError("The text is a single token, so there is nothing to predict. Use a longer one.")
            scoring.items = _shared(items, saved) if saved else items
            await scoring.score(settings.concurrency)

    try:
        uvloop.run(measure())
    finally:
        if scoring.scored:
            _conclude(scoring, saved, settings)


def _conclude(scoring: Scoring, saved: EvalRun | None, settings: EvalSettings) -> None:
    """Reports and saves. An interrupted run goes to a .partial file and prints no JSON, so it is never mistaken."""
    (run, *others), target = scoring.runs, Path(settings.save) if settings.save else None
    if saved:
        theirs = {item.key: item for item in saved.items}
        others = [structs.replace(saved, items=[theirs[item.key] for item in run.items])]
    if short := len(run.items) < len(scoring.items):
        target = target and target.with_name(f"{target.stem}.partial{target.suffix}")
        where = f", which go to {target}" if target else ""
        log.warning("The run was cut short after %d of %d items%s", len(run.items), len(scoring.items), where)
    try:
        if not (short and settings.json):
            report(run, others[0] if others else None, settings.json)
    finally:
        if target:
            check_target(target)
            save_run(target, run)


def _check_flags(files: Sequence[Path], settings: EvalSettings, typed: Collection[str]) -> bool:
    """Refuses flags that do not fit together, and returns whether the files hold questions."""
    for name in ("baseline", "save", "examples"):
        if getattr(settings, name) == "":
            raise SetupError(f"--{name} is empty. Give it a value, or leave it out.")
    if len(kinds := set(map(holds_questions, files))) > 1:
        raise SetupError("The files are both texts and questions. Run each kind by itself.")
    if settings.baseline_model and not ADDRESS.fullmatch(settings.baseline or ""):
        raise SetupError("--baseline-model needs a server's URL in --baseline.")
    of_questions, given = kinds.pop(), {*typed, *["examples"] * bool(settings.examples)}
    given |= {"answers"} if settings.answers != "auto" else set()
    if idle := given & ({"window", "cut"} if of_questions else {"shots", "chat", "examples", "answers"}):
        raise SetupError(f"--{min(idle)} has no effect on {'questions' if of_questions else 'a text'}. Leave it out.")
    return of_questions


def _inherit(saved: EvalRun, method: Method, typed: Collection[str], of_questions: bool) -> Method:
    if bool(saved.answers) != of_questions:
        raise SetupError(f"The saved run is of {'a text' if of_questions else 'questions'}. Give the same files.")
    for name in {"window", "cut", "shots", "chat"}.intersection(typed):
        if getattr(method, name) not in ("auto", theirs := getattr(saved.method, name)):
            raise SetupError(f"The saved run was made with --{name} {theirs}. Leave --{name} out.")
    own = {name: getattr(method, name) for name in ("limit", "top_logprobs") if name in typed}
    return structs.replace(saved.method, **own)


def _with_shots(method: Method, examples: str | None) -> Method:
    if method.shots and not examples:
        raise SetupError(f"{method.shots} shot(s) need --examples, a file or folder of answered questions.")
    return structs.replace(method, shots=SHOTS * bool(examples)) if method.shots is None else method


def _shared(items: Sequence[PromptedQuestion | Window], saved: EvalRun) -> list[PromptedQuestion | Window]:
    keys = {item.key for item in saved.items}
    if not (shared := [item for item in items if item.key in keys]):
        cause = " or with another tokenizer, which needs --cut bytes in both runs" * (saved.method.cut == "tokens")
        raise SetupError(f"The saved run has none of these prompts. It was made from other files{cause}.")
    if len(shared) < len(items):
        log.warning("The saved run has %d of these %d prompts, and only those are scored", len(shared), len(items))
    return shared
