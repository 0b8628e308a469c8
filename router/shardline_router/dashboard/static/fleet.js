// Draws one reading of /admin/dashboard: the tiles, the replicas with their ranks, and the operations.

import { History, SPAN_SECONDS } from "./history.js";
import { byId, bytes, counted, duration, fill, gauge, joined, list, number, part, percent, write } from "./view.js";

const RATE_SECONDS = 3;
const TOKEN_SECONDS = 15;
const REQUEST_SECONDS = 60; // a busy server may start few requests, if its answers are long
const speed = (point) => point.generated / point.seconds;

// `top` is the least that a chart's height stands for.
const TILES = [
  { title: "Throughput", over: RATE_SECONDS, of: speed, show: number, note: () => "tokens/s", top: 1 },
  {
    title: "Sequences", over: 0, of: (point) => point.running, show: number, top: 1,
    note: (point) => `running, ${number(point.waiting)} waiting`,
  },
  { title: "KV cache", over: 0, of: (point) => point.kv, show: percent, note: () => "in use", top: 1 },
  { title: "Time to first token", over: REQUEST_SECONDS, of: (point) => point.first_seconds / point.firsts, show: duration },
  { title: "Time per token", over: TOKEN_SECONDS, of: (point) => point.gap_seconds / point.gaps, show: duration },
  {
    title: "Prefix cache hits", over: REQUEST_SECONDS, of: (point) => point.cached / point.prompt, show: percent, top: 1,
    note: () => "of prompt tokens",
  },
];

let history = new History();
let ranks = new Map(); // the last reading of each rank's process, by replica and rank

export function forgetFleet() {
  history = new History();
  ranks = new Map();
  for (const id of ["tiles", "replicas", "operations", "model", "about", "counts", "faults"]) byId(id).replaceChildren();
}

/** Takes a reading of /admin/dashboard/ranks, or null if there was none. It shows with the fleet's next. */
export function noteRanks(data) {
  ranks = new Map((data?.ranks ?? []).map(({ replica, rank, result }) => {
    const before = ranks.get(`${replica}/${rank}`);
    const cores = (result.cpu_seconds - before?.cpu_seconds) / (data.uptime - before?.uptime);
    return [`${replica}/${rank}`, { ...result, uptime: data.uptime, cores: cores >= 0 ? cores : NaN }];
  }));
}

export function showHealth(text, tone) {
  write(byId("health"), text);
  byId("health").dataset.tone = tone;
}

export function showFleet(data) {
  history.add(data);
  // A load keeps the name that clients use, so the weights may be another model's.
  const renamed = data.source && data.source.split("@")[0] !== data.model;
  write(byId("model"), renamed ? data.source : data.model);
  document.title = `${byId("model").textContent} · Shardline`;
  const weights = data.quantize === "none" ? data.dtype : data.quantize;
  write(byId("about"), joined(
    renamed && `served as ${data.model}`, weights, `${number(data.max_model_len)}-token context`, `up ${duration(data.uptime)}`,
  ));
  const scaling = data.min_replicas < data.max_replicas && `autoscaling ${data.min_replicas} to ${data.max_replicas}`;
  write(byId("counts"), joined(
    scaling, `${data.routing} routing`, counted(data.failovers, "failover"), counted(data.refusals, "refusal"),
    ...data.retired.map((old) => `version ${old.version.slice(0, 8)} is finishing ${counted(old.requests, "request")}`),
  ));

  const up = data.replicas.filter((each) => each.linked && ["ready", "draining"].includes(each.state)).length;
  if (data.stopping) showHealth("Stopping", "bad");
  else if (data.asleep) showHealth("Asleep", "");
  else showHealth(`${up} of ${counted(data.replicas.length, "replica")} up`, toneOfFleet(up, data.replicas.length));

  for (const [element, tile] of list(byId("tiles"), "tile", TILES, (each) => each.title)) showTile(element, tile);
  for (const [element, replica] of list(byId("replicas"), "replica", data.replicas, (each) => each.id)) {
    showReplica(element, replica, data);
  }
  const faults = data.node_faults.map((node) => `Node ${node.address} (${node.hostname}) gets no ranks: ${node.cause}`);
  write(byId("faults"), [...faults, ...data.source_faults].join("\n"));
  for (const pair of list(byId("operations"), "operation", data.operations, (each) => each.id)) showOperation(...pair);
  byId("no-operations").hidden = data.operations.length > 0;
}

const toneOfFleet = (up, all) => (up === 0 ? "bad" : up < all ? "warn" : "good");

const TONES = {
  ready: "good", done: "good", starting: "busy", running: "busy", draining: "warn", failed: "bad", unreachable: "bad",
};

function showState(element, state) {
  fill(element, { state });
  part(element, "state").dataset.tone = TONES[state] ?? "";
}

function showTile(element, { title, over, of, show, note, top = 0 }) {
  const points = history.series(over);
  const value = of(points.at(-1));
  const idle = over > RATE_SECONDS && !Number.isFinite(value);
  const watched = Math.min(over, Math.round(points.at(-1).seconds + 0.5)); // less than `over` just after the page opens
  const none = points.at(-1).seconds ? `none in ${watched} s` : "measuring";
  fill(element, { title, value: show(value), note: idle ? none : note?.(points.at(-1)) ?? `${watched} s mean` });

  // The chart's line breaks wherever there was nothing to measure.
  const peak = Math.max(0, ...points.map(of).filter(Number.isFinite));
  const height = Math.max(top, peak) || 1;
  fill(element, { peak: peak ? `peak ${show(peak)}` : "" });
  const runs = [[]];
  for (const point of points) {
    if (Number.isFinite(of(point))) runs.at(-1).push([120 * (1 - point.age / SPAN_SECONDS), 30 - 28 * of(point) / height]);
    else runs.push([]);
  }
  const drawn = runs.filter((run) => run.length > 1);
  const line = (run) => `M${run.join("L")}`;
  element.querySelector(".line").setAttribute("d", drawn.map(line).join(""));
  element.querySelector(".area").setAttribute("d", drawn.map((run) => `${line(run)}V30H${run[0][0]}Z`).join(""));
}

function showReplica(element, replica, data) {
  const totals = data.totals[replica.id] ?? {};
  const drafts = totals.accepted + totals.rejected;
  showState(element, replica.state === "ready" && !replica.linked ? "unreachable" : replica.state);
  fill(element, {
    id: replica.id,
    speed: number(speed(history.last(RATE_SECONDS, replica.id))),
    about: joined(replica.backend, `TP ${replica.tp}`, `version ${replica.version.slice(0, 8)}`),
    counts: joined(
      totals.prompt && `${percent(totals.cached / totals.prompt)} cache hits`,
      drafts && `${percent(totals.accepted / drafts)} of drafts accepted`,
      drafts && `${(totals.generated / (totals.generated - totals.accepted)).toFixed(1)} tokens a step`,
      counted(totals.preemptions ?? 0, "preemption"),
      counted(replica.restarts, "restart"),
    ),
    error: replica.error ? `Last failure: ${replica.error}` : "",
  });
  part(element, "error").classList.toggle("past", replica.state === "ready");
  showProgress(element, replica.progress);
  element.classList.toggle("down", !replica.linked || replica.state === "asleep");
  const of = (value, limit) => [limit ? value / limit : 0, `${number(value)} of ${number(limit)}`];
  gauge(element, "running", ...of(replica.running, data.max_running));
  gauge(element, "waiting", ...of(replica.waiting, data.max_queue));
  gauge(element, "kv", replica.kv_use, `${percent(replica.kv_use)} of ${number(replica.kv_cache_tokens)}`);

  element.querySelector("table").hidden = replica.ranks.length === 0;
  for (const [row, rank] of list(element.querySelector("tbody"), "rank", replica.ranks, (each) => each.rank)) {
    const live = ranks.get(`${replica.id}/${rank.rank}`);
    fill(row, {
      rank: rank.rank, node: rank.node, pid: rank.pid, device: rank.device,
      weights: bytes(rank.weight_bytes), memory: bytes(live?.private_bytes), cpu: percent(live?.cores),
    });
    part(row, "device").title = rank.budget
      ? `${bytes(rank.budget.total_bytes)}, with ${bytes(rank.budget.kv_bytes)} for the KV cache`
      : counted(rank.threads, "thread");
  }
}

function showProgress(element, progress) {
  element.querySelector('[data-gauge="progress"]').hidden = !progress;
  if (!progress) return;
  const share = progress.total ? progress.done / progress.total : null;
  fill(element, { stage: progress.stage });
  element.querySelector('[data-gauge="progress"] progress').ariaLabel = progress.stage;
  gauge(element, "progress", share, share === null ? "" : percent(share));
}

const EVERY_OPERATIONS = ["drain_seconds", "force"];

function showOperation(element, operation) {
  const queued = operation.progress?.stage === "queued";
  const parameters = Object.entries(operation.parameters)
    .filter(([name, value]) => !EVERY_OPERATIONS.includes(name) && value !== false)
    .filter(([name, value]) => name !== "load_format" || value !== "auto")
    .map(([name, value]) => `${name} ${typeof value === "object" ? JSON.stringify(value) : value}`);
  const cancelled = operation.error?.code === "cancelled";
  showState(element, queued ? "queued" : cancelled ? "cancelled" : operation.state);
  part(element, "cancel").hidden = operation.state !== "running";
  fill(element, {
    kind: operation.kind,
    parameters: parameters.join(", "),
    when: joined(
      operation.user,
      new Date(operation.created).toLocaleTimeString([], { hourCycle: "h23" }),
      operation.seconds !== null && `took ${duration(operation.seconds)}`,
    ),
    error: operation.error?.message ?? "",
  });
  showProgress(element, queued ? null : operation.progress);
}
