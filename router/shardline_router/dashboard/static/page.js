// Asks for the admin key, and then reads /admin/dashboard once a second.

import { forgetAction, startActions } from "./actions.js";
import { chatWith, forgetChat, offerModels, startChat } from "./chat.js";
import { forgetFleet, noteRanks, showFleet, showHealth, showOperations } from "./fleet.js";
import { forgetModels, showModels } from "./models.js";
import { byId, pause } from "./view.js";

const POLL_MILLISECONDS = 1000;
const RANKS_MILLISECONDS = 2000;
const TIMEOUT_MILLISECONDS = 10_000;
const STORED = "shardline-admin-key";
const WRONG_KEY = "That is not the admin key.";

let session = null; // holds the key. A reply that was asked for in an earlier session is ignored
let shown = null; // the model that the page describes
let refresh = () => {}; // ends the pause before the next reading

const HEADERS = { "Content-Type": "application/json", "X-Shardline-User": "dashboard" };
const call = (path, options) => fetch(path, { ...options, headers: { ...HEADERS, Authorization: `Bearer ${session.key}` } });

/** The chosen model is in the address, as #model=NAME, so that a reload or a link keeps it. */
const chosen = () => new URLSearchParams(location.hash.slice(1)).toString();

function choose(name) {
  history.replaceState(null, "", `#${new URLSearchParams({ model: name })}`);
  refresh();
}

/** A browser may be set to refuse storage, and the key then lasts until the page is reloaded. */
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function lock(reason = "") {
  session = shown = null;
  stored((storage) => storage.removeItem(STORED));
  forgetAction();
  forgetModels();
  forgetFleet();
  forgetChat();
  offerModels([]);
  document.title = "Shardline";
  byId("page").hidden = true;
  byId("gate").hidden = false;
  byId("gate-error").textContent = reason;
  byId("key").select();
}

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
    const { data } = document.hidden ? {} : await read(`admin/dashboard/ranks?${chosen()}`); // every rank is asked
    if (session === own) noteRanks(data?.id === shown?.id ? data : null);
    await pause(RANKS_MILLISECONDS);
  }
}

function show(data) {
  const switched = data.id !== shown?.id;
  shown = data;
  if (switched) forgetFleet();
  showModels(data.deployments, shown);
  offerModels(data.deployments);
  if (switched) chatWith(data.name);
  showFleet(data);
  showOperations(data);
}

async function watch(key) {
  if (!/^[ -~]+$/.test(key)) return lock(WRONG_KEY); // no header could carry it
  const own = (session = { key });
  let answered = null;
  while (session === own) {
    const asked = chosen();
    const { status, data } = await read(asked ? `admin/dashboard?${asked}` : "admin/dashboard");
    if (session !== own) return;
    if (asked !== chosen()) continue;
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
      show(data);
    } else {
      showHealth(`No answer since ${answered.toLocaleTimeString([], { hourCycle: "h23" })}`, "bad");
    }
    await Promise.race([pause(POLL_MILLISECONDS), new Promise((resume) => (refresh = resume))]);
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
byId("models").addEventListener("click", ({ target }) => choose(target.closest("tr").dataset.key));
startChat(call);
startActions(call, () => shown, (ended) => (ended?.kind === "models" && !ended.error ? choose(ended.model) : refresh()));

const key = stored((storage) => storage.getItem(STORED));
if (key) watch(key);
else lock();
