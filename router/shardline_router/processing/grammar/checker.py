"""Compiles every grammar in a separate process before a rank sees it, and caches the results."""

import asyncio
import contextlib
import signal
from collections import OrderedDict
from hashlib import sha256

from shardline_core import wire
from shardline_core.errors import ApiError, invalid, shorten
from shardline_core.messages import Lexicon
from shardline_router import limits
from shardline_router.children import start_child
from shardline_router.metrics.trace import ignore
from shardline_router.processing.grammar.spec import Compiled, Fault, GrammarSpec

_PROCESSES = 2  # so that one slow grammar holds up no other
_KEPT_VERDICTS = 128
_RESUME_SECONDS = 3


class _Compiler:
    """Runs one process of compiler.py, for one vocabulary."""

    def __init__(self, lexicon: Lexicon) -> None:
        self.key = lexicon.key
        self._unsent = wire.encode(lexicon)
        self._decoder = wire.Decoder[Compiled | Fault](Compiled | Fault)
        self._socket, self._process = start_child("shardline_router.processing.grammar.compiler")
        self._socket.setblocking(False)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def ask(self, spec: bytes) -> Compiled | Fault | int:
        """Returns the compiled grammar or its fault, or the exit status if the process ends."""
        loop = asyncio.get_running_loop()
        resuming = asyncio.create_task(self._keep_resuming())
        try:
            with contextlib.suppress(ConnectionError):
                await loop.sock_sendall(self._socket, self._unsent + spec)
                self._unsent = b""
                while data := await loop.sock_recv(self._socket, 1 << 16):
                    if verdicts := list(self._decoder.feed(data)):
                        return verdicts[0]
        finally:
            resuming.cancel()
        return await asyncio.to_thread(self._process.wait)

    async def _keep_resuming(self) -> None:
        """Resumes the process in case a signal has stopped it, since its limit on CPU time would then never end it."""
        while True:
            await asyncio.sleep(_RESUME_SECONDS)
            self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self._process.kill()
        self._socket.close()
        asyncio.get_running_loop().run_in_executor(None, self._process.wait)


class GrammarChecker:
    """Keeps a small pool of compiler processes, which start when they are first needed."""

    def __init__(self, lenient: bool = True) -> None:
        self._lenient = lenient  # or else every schema counts as strict
        self._turns = asyncio.Semaphore(_PROCESSES)
        self._idle: list[_Compiler] = []
        self._verdicts: OrderedDict[bytes, Compiled | Fault] = OrderedDict()
        self._asked: dict[bytes, asyncio.Event] = {}

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def compile(self, spec: GrammarSpec, lexicon: Lexicon) -> str:
        """Returns the grammar, or raises ApiError. Requests with the same spec share one compilation."""
        message = wire.encode(spec if self._lenient else spec.all_strict())
        key = sha256(lexicon.key + message).digest()
        while asked := self._asked.get(key):
            await asked.wait()
        if (verdict := self._verdicts.pop(key, None)) is None:
            self._asked[key] = asyncio.Event()
            try:
                answer = await self._ask(message, lexicon)
            finally:
                self._asked.pop(key).set()
            verdict = _cause_of_death(answer, spec) if isinstance(answer, int) else answer
        self._verdicts[key] = verdict
        if len(self._verdicts) > _KEPT_VERDICTS:
            self._verdicts.popitem(last=False)
        if isinstance(verdict, Fault):
            problem = f"{verdict.param} cannot be enforced: {shorten(_reworded(verdict.reason), 600)}"
            raise invalid(verdict.param, problem, "invalid_grammar")
        for keyword in verdict.ignored:
            ignore(keyword)
        return verdict.grammar

    async def _ask(self, spec: bytes, lexicon: Lexicon) -> Compiled | Fault | int:
        async with self._turns:
            compiler = self._take(lexicon)
            try:
                answer = await compiler.ask(spec)
            except BaseException:  # its client has gone
                compiler.close()
                raise
            self._idle.append(compiler)
            return answer

    def _take(self, lexicon: Lexicon) -> _Compiler:
        for compiler in self._idle:
            if compiler.key == lexicon.key and compiler.alive:
                self._idle.remove(compiler)
                return compiler
        if self._idle:
            self._idle.pop(0).close()
        return _Compiler(lexicon)


def _cause_of_death(status: int, spec: GrammarSpec) -> Fault:
    reasons = {
        signal.SIGPROF: f"it takes over {limits.GRAMMAR_SECONDS} s to compile",
        signal.SIGABRT: f"it needs over {limits.GRAMMAR_MEMORY_BYTES >> 20} MiB to compile",
        signal.SIGSEGV: "its rules or references are nested too deeply",
    }
    for number, reason in reasons.items():
        if status == -number:
            return Fault(spec.param, f"{reason}. Simplify it.")
    raise ApiError(500, "internal_error", f"The process that compiles grammars ended with status {status}.")


def _reworded(reason: str) -> str:
    """Rewords llguidance's errors, whose advice is about options that a client cannot set."""
    if "coerce_one_of" in reason:
        return "oneOf is not supported where its options overlap in this way. Use anyOf, or turn strict off."
    return reason.replace("Unimplemented keys:", "these keywords are not supported:")
