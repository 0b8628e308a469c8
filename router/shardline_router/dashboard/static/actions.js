// The dialog for an admin command: its form, a confirmation, the operation's progress, and the outcome.

import { byId, create, duration, part, pause, showProgress, write } from "./view.js";

const POLL_MILLISECONDS = 250;
const SCHEMES = ["none", "int8", "int4-32", "int4-64", "int4-128", "fp8", "auto"];
const SHARED = "the server's setting";
const SOURCE = { name: "source", label: "Source", hint: "a hub id, or a folder, file or URI that the server can read", required: true };
const REPLICAS = { name: "replicas", label: "Replicas", hint: "2, a range such as 1:4, or 0:1 to start on demand" };
const TP = { name: "tp", label: "Ranks in each replica, or in each stage", type: "number" };
const PP = { name: "pp", label: "Pipeline stages, to change them", type: "number" };
const KEEPS_SERVING = "It serves meanwhile, and you can roll this back.";

// Each is POST /admin/KEY with the model and its fields, unless it has a `request`. A field that is left empty is not sent.
const ACTIONS = {
  add: {
    title: "Add a model",
    fields: () => [
      SOURCE,
      { name: "name", label: "Name", hint: "the source" },
      { name: "task", label: "Task", choices: ["", "generate", "embed", "rerank"], hint: "from the model" },
      { name: "quantize", label: "Quantize", choices: ["", ...SCHEMES], hint: SHARED },
      REPLICAS,
      { ...TP, hint: SHARED },
    ],
    question: (_, { source, name }) => `Serve ${source}${name ? ` as ${name}` : ""}? The other models go on serving.`,
    request: (_, values) => ["POST", "models", values],
    outcome: (operation) => `${operation.model} was added.`,
  },
  load: {
    title: "Load weights",
    fields: () => [SOURCE, { name: "revision", label: "Revision", hint: "main" }],
    question: (model, { source }) => `Replace the weights of ${model.name} with ${source}? ${KEEPS_SERVING}`,
  },
  quantize: {
    title: "Quantize",
    fields: (model) => [
      { name: "scheme", label: "Scheme", choices: SCHEMES, value: model.quantize === "int8" ? "int4-32" : "int8" },
      { name: "calibrate", label: "Calibrate", hint: "off, auto, or a text file that the server can read" },
    ],
    question: (model, { scheme }) => `Quantize ${model.name} from ${model.quantize} to ${scheme}? ${KEEPS_SERVING}`,
  },
  scale: {
    title: "Scale",
    fields: ({ min_replicas: least, max_replicas: most }) => [
      { ...REPLICAS, required: true, value: least < most ? `${least}:${most}` : least },
    ],
    question: (model, { replicas }) => `Scale ${model.name} to ${replicas} replica(s)? No open request fails.`,
  },
  reshard: {
    title: "Reshard",
    fields: (model) => [{ ...TP, required: true, value: model.replicas[0]?.tp }, PP],
    question: (model, { tp, pp = model.replicas[0]?.pp }) =>
      `Give each replica of ${model.name} ${pp > 1 ? `${pp} stages of ` : ""}${tp} rank(s)? ${KEEPS_SERVING}`,
  },
  rollback: { title: "Roll back", question: (model) => `Undo the last change to the weights of ${model.name}?` },
  sleep: { title: "Sleep", question: (model) => `Put ${model.name} to sleep? It refuses requests until you wake it.` },
  wake: { title: "Wake", question: (model) => `Wake ${model.name}?` },
  remove: {
    title: "Remove",
    question: (model) => `Remove ${model.name} and its adapters? Its open requests end first. This cannot be rolled back.`,
    request: (model) => ["DELETE", `models/${encodeURIComponent(model.name)}`, {}],
    outcome: (operation) => `${operation.model} was removed.`,
  },
};

const dialog = byId("dialog");
let open = null; // the action in the dialog, with its model as it was then, its values, and later its operation

export function forgetAction() {
  open = null;
  dialog.close();
  for (const id of ["dialog-title", "fields", "question", "outcome", "dialog-error"]) byId(id).replaceChildren();
}

/** `call` is `fetch`, with the key. `chosen` gives the model on the page, and `changed` is told of an ended operation. */
export function startActions(call, chosen, changed) {
  byId("models-section").addEventListener("click", ({ target }) => {
    if (target.dataset.action) begin(target.dataset.action, chosen());
  });
  byId("dialog-form").addEventListener("submit", (event) => {
    event.preventDefault();
    const fields = [...byId("fields").querySelectorAll("input, select")].filter((field) => field.value.trim());
    confirm(Object.fromEntries(fields.map((it) => [it.name, it.type === "number" ? it.valueAsNumber : it.value.trim()])));
  });
  // A double click on Continue must not confirm.
  byId("confirm").addEventListener("click", (event) => event.detail < 2 && run(call, open).then(changed));
  byId("back").addEventListener("click", () => step("form"));
  byId("stop").addEventListener("click", () => send(call, "DELETE", `operations/${open.operation.id}`));
  byId("close").addEventListener("click", forgetAction);
  dialog.addEventListener("close", () => dialog.open || forgetAction());
}

function step(name, error = "") {
  for (const each of dialog.querySelectorAll("[data-steps]")) each.hidden = !each.dataset.steps.split(" ").includes(name);
  byId("back").hidden ||= !open.action.fields;
  write(byId("dialog-error"), error);
  (name === "form" ? byId("fields").querySelector("input, select") : byId("close")).focus();
}

function begin(key, model) {
  const action = ACTIONS[key];
  open = { key, action, model };
  write(byId("dialog-title"), key === "add" ? action.title : `${action.title}: ${model.name}`);
  write(byId("confirm"), action.title.replace("a model", "").trim());
  byId("fields").replaceChildren(...(action.fields?.(model) ?? []).map(field));
  dialog.showModal();
  if (action.fields) step("form");
  else confirm({});
}

function field({ name, label, hint = "", choices, type = "text", required = false, value = "" }) {
  const row = create(choices ? "choice-field" : "text-field");
  const input = row.lastElementChild;
  write(part(row, "label"), label);
  if (choices) input.append(...choices.map((choice) => new Option(choice || hint, choice)));
  else Object.assign(input, { type, placeholder: hint });
  Object.assign(input, { name, required, value });
  return row;
}

function confirm(values) {
  open.values = values;
  write(byId("question"), open.action.question(open.model, values));
  step("confirm");
}

/** Returns the reply's body as `data`, or else an `error` and the `status` if there was a reply. */
async function send(call, method, route, body) {
  try {
    const response = await call(`admin/${route}`, { method, body: body && JSON.stringify(body) });
    const data = await response.json().catch(() => null);
    if (response.ok && data) return { data };
    return { status: response.status, error: data?.error?.message ?? `HTTP ${response.status}` };
  } catch {
    return { error: "The router does not answer." };
  }
}

/** Follows the operation while its dialog is open, and returns it if it ended. It goes on in the server either way. */
async function run(call, own) {
  const { key, action, model, values } = own;
  step("sending");
  showProgress(dialog, { stage: "sending" });
  let reply = await send(call, ...(action.request?.(model, values) ?? ["POST", key, { model: model.name, ...values }]));
  if (open !== own) return null;
  if (reply.error) return step(action.fields ? "form" : "failed", reply.error);
  step("running");
  while ((own.operation = reply.data ?? own.operation).state === "running") {
    showProgress(dialog, own.operation.progress ?? { stage: "working" });
    write(byId("dialog-error"), reply.error ?? "");
    await pause(POLL_MILLISECONDS);
    if (open === own) reply = await send(call, "GET", `operations/${own.operation.id}`);
    if (open !== own) return null;
    if (reply.status === 404) return step("failed", reply.error);
  }
  const { error, seconds, version, previous_version: before } = own.operation;
  const changed = before && version !== before ? `The version is ${version.slice(0, 8)}, from ${before.slice(0, 8)}.` : "";
  write(byId("outcome"), `Done in ${duration(seconds)}. ${action.outcome?.(own.operation) ?? changed}`);
  step(error ? "failed" : "done", error?.message);
  return own.operation;
}
