// Draws one reading of /admin/dashboard: the chosen model's tiles, its replicas with their ranks, and the operations.

import { History, SPAN_SECONDS } from "./history.js";
import {
  byId, bytes, counted, duration, fill, gauge, joined, list, number, part, percent, showProgress, showState, weightsOf, write,
} from "./view.js";

const RATE_SECONDS = 3;
const TOKEN_SECONDS = 15;
const REQUEST_SECONDS = 60; // a busy server may start few requests, if its answers are long
const speed = (point) => point.generated / point.seconds;
const inputSpeed = (point) => (point.prompt ?? 0) / point.seconds;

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
const POOLING_TILES = [
  { ...TILES[0], of: inputSpeed, note: () => "input tokens/s" },
  { ...TILES[1], title: "Texts" },
  { title: "Time per request", over: REQUEST_SECONDS, of: (point) => point.request_seconds / point.requests, show: duration },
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
  history.add({ ...data, boot_id: `${data.boot_id}/${data.id}` });
  // A load keeps the name that clients use, so the weights may be another model's.
  const renamed = data.source && data.source.split("@")[0] !== data.model;
  write(byId("model"), renamed ? data.source : data.model);
  document.title = `${byId("model").textContent} · Shardline`;
  write(byId("about"), joined(
    renamed && `served as ${data.model}`, weightsOf(data), `${number(data.max_model_len)}-token context`, `up ${duration(data.uptime)}`,
  ));
  const scaling = data.min_replicas < data.max_replicas && `autoscaling ${data.min_replicas} to ${data.max_replicas}`;
  write(byId("counts"), joined(
    scaling, `${data.routing} routing`, counted(data.failovers, "failover"), counted(data.refusals, "refusal"),
    data.routers.length > 1 && `${data.routers.filter((each) => each.up).length} of ${data.routers.length} routers up`,
    data.handovers && counted(data.handovers, "handover"),
    ...data.retired.map((old) => `version ${old.version.slice(0, 8)} is finishing ${counted(old.requests, "request")}`),
  ));

  const up = data.replicas.filter((each) => each.linked && ["ready", "draining"].includes(each.state)).length;
  if (data.stopping) showHealth("Stopping", "bad");
  else if (data.asleep) showHealth("Asleep", "");
  else if (data.status === "idle") showHealth("Idle", "");
  else showHealth(`${up} of ${counted(data.replicas.length, "replica")} up`, toneOfFleet(up, data.replicas.length));

  const tiles = data.task === "generate" ? TILES : POOLING_TILES;
  for (const [element, tile] of list(byId("tiles"), "tile", tiles, (each) => each.title)) showTile(element, tile);
  for (const [element, replica] of list(byId("replicas"), "replica", data.replicas, (each) => each.id)) {
    showReplica(element, replica, data);
  }
  byId("no-replicas").hidden = data.status !== "idle";
  const faults = data.node_faults.map((node) => `Node ${node.address} (${node.hostname}) gets no ranks: ${node.cause}`);
  write(byId("faults"), [...faults, ...data.source_faults, ...(data.replicas.length ? [] : [data.error])].join("\n"));
}

/** Lists the operations of every model, and names their models if there are several. */
export function showOperations({ operations, deployments }) {
  const several = new Set([...deployments, ...operations].map((each) => each.model).filter(Boolean)).size > 1;
  for (const pair of list(byId("operations"), "operation", operations, (each) => each.id)) showOperation(...pair, several);
  byId("no-operations").hidden = operations.length > 0;
}

const toneOfFleet = (up, all) => (up === 0 ? "bad" : up < all ? "warn" : "good");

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
  const generates = data.task === "generate";
  const drafts = totals.accepted + totals.rejected;
  showState(element, replica.state === "ready" && !replica.linked ? "unreachable" : replica.state);
  fill(element, {
    id: replica.id,
    speed: number((generates ? speed : inputSpeed)(history.last(RATE_SECONDS, replica.id))),
    about: joined(replica.role === "prefill" && "prefill", replica.backend, `TP ${replica.tp}`, replica.pp > 1 && `PP ${replica.pp}`, `version ${replica.version.slice(0, 8)}`),
    counts: joined(
      generates && totals.prompt && `${percent(totals.cached / totals.prompt)} cache hits`,
      replica.role === "prefill" && `${counted(totals.split_prompts ?? 0, "prompt")} read`,
      drafts && `${percent(totals.accepted / drafts)} of drafts accepted`,
      drafts && `${(totals.generated / (totals.generated - totals.accepted)).toFixed(1)} tokens a step`,
      generates && counted(totals.preemptions ?? 0, "preemption"),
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
  element.querySelector('[data-gauge="kv"]').hidden = !generates;
  gauge(element, "kv", replica.kv_use, `${percent(replica.kv_use)} of ${number(replica.kv_cache_tokens)}`);
  showTiers(element, replica.kv_tiers);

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

const TIERS = { host: "host memory", store: "the store", peer: "peers" };

function showTiers(element, tiers) {
  for (const name of ["host", "store"]) {
    const { used_bytes: used, capacity_bytes: most } = tiers[name] ?? {};
    element.querySelector(`[data-gauge="${name}"]`).hidden = !most;
    if (most) gauge(element, name, used / most, `${bytes(used)} of ${bytes(most)}`);
  }
  const all = Object.entries(tiers);
  const fetched = all.map(([name, tier]) => tier.read_tokens && `${counted(tier.read_tokens, "token")} from ${TIERS[name]}`);
  const faults = all.flatMap(([name, tier]) => (
    Object.entries(tier.faults).map(([kind, count]) => count && `${counted(count, "fault")} in ${TIERS[name]}: ${kind}`)
  ));
  const sent = tiers.peer?.written_bytes && `${bytes(tiers.peer.written_bytes)} sent to peers`;
  fill(element, { transfers: joined(...fetched, sent), "tier-faults": joined(...faults) });
}

const EVERY_OPERATIONS = ["model", "drain_seconds", "force"];
const KINDS = { models: "add-model" }; // an operation's kind is its route

function showOperation(element, operation, several) {
  const queued = operation.progress?.stage === "queued";
  const parameters = Object.entries({ ...operation.parameters, settings: false, ...operation.parameters.settings })
    .filter(([name, value]) => !EVERY_OPERATIONS.includes(name) && value !== false)
    .filter(([name, value]) => name !== "load_format" || value !== "auto")
    .map(([name, value]) => `${name} ${typeof value === "object" ? JSON.stringify(value) : value}`);
  const cancelled = operation.error?.code === "cancelled";
  showState(element, queued ? "queued" : cancelled ? "cancelled" : operation.state);
  part(element, "cancel").hidden = operation.state !== "running";
  fill(element, {
    model: several ? operation.model : "",
    kind: KINDS[operation.kind] ?? operation.kind,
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
