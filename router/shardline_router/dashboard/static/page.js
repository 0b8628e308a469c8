// Asks for the admin key, and then reads /admin/dashboard once a second.

import { forgetChat, offerModels, startChat } from "./chat.js";
import { forgetFleet, noteRanks, showFleet, showHealth } from "./fleet.js";
import { byId } from "./view.js";

const POLL_MILLISECONDS = 1000;
const RANKS_MILLISECONDS = 2000;
const TIMEOUT_MILLISECONDS = 10_000;
const STORED = "shardline-admin-key";
const WRONG_KEY = "That is not the admin key.";

let session = null; // holds the key. A reply that was asked for in an earlier session is ignored

const call = (path, options) =>
  fetch(path, { ...options, headers: { Authorization: `Bearer ${session.key}`, "Content-Type": "application/json" } });

/** A browser may be set to refuse storage, and the key then lasts until the page is reloaded. */
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function lock(reason = "") {
  session = null;
  stored((storage) => storage.removeItem(STORED));
  forgetFleet();
  forgetChat();
  offerModels([]);
  document.title = "Shardline";
  byId("page").hidden = true;
  byId("gate").hidden = false;
  byId("gate-error").textContent = reason;
  byId("key").select();
}

const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

async function read(path) {
  try {
    const response = await call(path, { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
    return { status: response.status, data: response.ok ? await response.json() : null };
  } catch {
    return {};
  }
}

async function watchRanks(own) {
  while (session === own) {
    const { data } = document.hidden ? {} : await read("admin/dashboard/ranks"); // every rank is asked
    if (session === own) noteRanks(data);
    await pause(RANKS_MILLISECONDS);
  }
}

async function watch(key) {
  if (!/^[ -~]+$/.test(key)) return lock(WRONG_KEY); // no header could carry it
  const own = (session = { key });
  let answered = null;
  while (session === own) {
    const { status, data } = await read("admin/dashboard");
    if (session !== own) return;
    if (status === 401) return lock(answered ? "The admin key has changed." : WRONG_KEY);
    if (!data && !answered) {
      byId("gate").hidden = false;
      byId("gate-error").textContent = "The router does not answer. Trying again.";
      await pause(POLL_MILLISECONDS);
      continue;
    }
    if (!answered) {
      stored((storage) => storage.setItem(STORED, key));
      byId("key").value = "";
      byId("gate").hidden = true;
      byId("page").hidden = false;
      watchRanks(own);
    }
    byId("fleet").classList.toggle("stale", !data);
    if (data) {
      answered = new Date();
      showFleet(data);
      offerModels(data.models);
    } else {
      showHealth(`No answer since ${answered.toLocaleTimeString([], { hourCycle: "h23" })}`, "bad");
    }
    await pause(POLL_MILLISECONDS);
  }
}

byId("gate").addEventListener("submit", (event) => {
  event.preventDefault();
  watch(byId("key").value.trim());
});
byId("lock").addEventListener("click", () => lock());
byId("operations").addEventListener("click", async ({ target }) => {
  if (target.dataset.part !== "cancel") return;
  target.disabled = true;
  const response = await call(`admin/operations/${target.closest("li").dataset.key}`, { method: "DELETE" }).catch(() => null);
  target.disabled = Boolean(response?.ok);
});
startChat(call);

const key = stored((storage) => storage.getItem(STORED));
if (key) watch(key);
else lock();
