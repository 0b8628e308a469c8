// Puts values on the page. Everything goes in as text, and the page's policy forbids parsing any as HTML.

export const byId = (id) => document.getElementById(id);

export const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

export const create = (template) => byId(template).content.firstElementChild.cloneNode(true);

export const part = (element, name) => element.querySelector(`[data-part="${name}"]`);

/** Text that has not changed is left alone, so that it stays selected. */
export function write(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

export function fill(element, texts) {
  for (const [name, text] of Object.entries(texts)) write(part(element, name), text);
}

/** Keeps one child for each item, in the items' order, and returns each child with its item. */
export function list(parent, template, items, keyOf) {
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const pairs = items.map((item, index) => {
    const key = String(keyOf(item));
    const child = old.get(key) ?? create(template);
    old.delete(key);
    child.dataset.key = key;
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    return [child, item];
  });
  for (const child of old.values()) child.remove();
  return pairs;
}

/** A share of null is one that is not known. */
export function gauge(element, name, share, text) {
  const row = element.querySelector(`[data-gauge="${name}"]`);
  const bar = row.querySelector("progress");
  if (share === null) bar.removeAttribute("value");
  else bar.value = share;
  row.classList.toggle("full", ["running", "waiting", "kv"].includes(name) && share >= 0.9);
  write(row.lastElementChild, text);
}

const TONES = {
  ready: "good", serving: "good", done: "good", starting: "busy", running: "busy",
  draining: "warn", removing: "warn", failed: "bad", unreachable: "bad",
};

export function showState(element, state) {
  fill(element, { state });
  part(element, "state").dataset.tone = TONES[state] ?? "";
}

export function showProgress(element, progress) {
  element.querySelector('[data-gauge="progress"]').hidden = !progress;
  if (!progress) return;
  const share = progress.total ? progress.done / progress.total : null;
  fill(element, { stage: progress.stage });
  element.querySelector('[data-gauge="progress"] progress').ariaLabel = progress.stage;
  gauge(element, "progress", share, share === null ? "" : percent(share));
}

const NONE = "–";

export const number = (value) =>
  Number.isFinite(value) ? value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 }) : NONE;

/** Only nothing reads as 0%. */
export function percent(share) {
  if (!Number.isFinite(share)) return NONE;
  return share > 0 && share < 0.001 ? "<0.1%" : `${number(100 * share)}%`;
}

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return NONE;
  if (seconds < 1) return `${number(1000 * seconds)} ms`;
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

export function bytes(size) {
  if (!Number.isFinite(size)) return NONE;
  return size < 1e9 ? `${number(size / 1e6)} MB` : `${number(size / 1e9)} GB`;
}

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const weightsOf = (model) => (model.quantize === "none" ? model.dtype : model.quantize);

export const joined = (...parts) => parts.filter(Boolean).join(" · ");
