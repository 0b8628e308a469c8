"""A headless Chromium, driven over its DevTools socket. It can reach only 127.0.0.1."""

import asyncio
import base64
import json
import os
import signal
import subprocess
import tempfile
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import count, product
from pathlib import Path

import aiohttp

from programs import installed
from serving import wait_until

PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-port=0",
]


@contextmanager
def chromium():
    """Gives the address of its DevTools."""
    program = installed(*PROGRAMS, package=PROGRAMS[0])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        log = Path(profile) / "log"
        command = [program, *FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        with log.open("w") as errors:
            process = subprocess.Popen(command, stdout=errors, stderr=errors, start_new_session=True)
        try:
            port = Path(profile) / "DevToolsActivePort"
            wait_until(lambda: (port.exists() and "\n" in port.read_text()) or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield f"http://127.0.0.1:{port.read_text().split()[0]}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class Tab:
    def __init__(self, socket):
        self._socket, self._ids = socket, count()
        self.faults = []  # uncaught errors, and whatever the page's policy blocked
        self.urls = []  # that it asked for

    async def call(self, method, **parameters):
        await self._socket.send_json({"id": (number := next(self._ids)), "method": method, "params": parameters})
        while (message := await self._socket.receive_json()).get("id") != number:
            event, details = message.get("method"), message.get("params")
            if event == "Network.requestWillBeSent":
                self.urls.append(details["request"]["url"])
            if event == "Runtime.exceptionThrown" or (
                event == "Log.entryAdded"
                and details["entry"]["source"] != "network"
                and details["entry"]["level"] == "error"
            ):
                self.faults.append(details)
        assert "error" not in message, message
        return message["result"]

    async def value(self, expression):
        answer = await self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    async def text(self, selector="body"):
        """What a person can see of it."""
        return await self.value(f"(e => e?.checkVisibility() ? e.innerText : '')({_find(selector)})")

    async def shows(self, selector, *parts, seconds=40):
        deadline = asyncio.get_running_loop().time() + seconds
        while True:
            text = " ".join((await self.text(selector)).split())
            if text and all(part in text for part in parts):
                return text
            assert asyncio.get_running_loop().time() < deadline, (selector, parts, await self.text(), self.faults)
            await asyncio.sleep(0.05)

    async def open(self, url):
        """Returns once the new page's scripts have run."""
        await self.value("window.old = true")
        await self.call("Page.navigate", url=url)
        while True:
            with suppress(AssertionError):  # the old page may go in the middle of the question
                if await self.value("!window.old && document.readyState == 'complete'"):
                    return
            await asyncio.sleep(0.05)

    async def click(self, selector, times=1):
        await self.value(f"{_find(selector)}.scrollIntoView({{block: 'nearest'}})")
        box = await self.value(f"{_find(selector)}.getBoundingClientRect().toJSON()")
        where = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for number, kind in product(range(times), ("mousePressed", "mouseReleased")):
            await self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=number + 1, **where)

    async def enter(self, selector, text):
        """Replaces a field's text, and presses Enter."""
        await self.click(selector)
        await self.value(f"{_find(selector)}.select()")
        await self.call("Input.insertText", text=text)
        for kind in ("keyDown", "keyUp"):
            await self.call("Input.dispatchKeyEvent", type=kind, key="Enter", text="\r", windowsVirtualKeyCode=13)

    async def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        await self.call("Emulation.setDeviceMetricsOverride", **size)

    async def screenshot(self):
        return base64.b64decode((await self.call("Page.captureScreenshot"))["data"])


def _find(selector):
    return f"document.querySelector({json.dumps(selector)})"


@asynccontextmanager
async def new_tab(devtools):
    """Leaving it fails if the page had a fault."""
    async with aiohttp.ClientSession() as http:
        async with http.put(f"{devtools}/json/new") as response:
            target = await response.json()
        async with http.ws_connect(target["webSocketDebuggerUrl"], max_msg_size=0) as socket:
            tab = Tab(socket)
            for domain in ("Runtime", "Log", "Network"):
                await tab.call(f"{domain}.enable")
            await tab.resize(1280, 800)
            yield tab
            await tab.value("0")
            assert not tab.faults
        async with http.get(f"{devtools}/json/close/{target['id']}"):
            pass
