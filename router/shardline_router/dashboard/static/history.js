// The last readings of /admin/dashboard, which has only totals. Rates are the differences between two of them.

export const SPAN_SECONDS = 60;

export class History {
  #readings = [];
  #bootId;

  add({ uptime, totals, replicas, boot_id, waiting_requests }) {
    if (boot_id !== this.#bootId) this.#readings = []; // another router's totals began at 0
    this.#bootId = boot_id;
    const sum = (of) => replicas.reduce((total, replica) => total + of(replica), 0);
    const all = {};
    for (const each of Object.values(totals)) {
      for (const [name, value] of Object.entries(each)) all[name] = (all[name] ?? 0) + value;
    }
    this.#readings.push({
      uptime,
      totals: { ...totals, all },
      running: sum((replica) => replica.running),
      waiting: sum((replica) => replica.waiting) + waiting_requests,
      kv: sum((replica) => replica.kv_use * replica.kv_cache_tokens) / sum((replica) => replica.kv_cache_tokens),
    });
    this.#readings = this.#readings.filter((each) => each.uptime > uptime - 2 * SPAN_SECONDS);
  }

  /** The last reading, with `seconds` and how far each total of that replica grew in about that many before it. */
  last(seconds, replica = "all") {
    return this.#at(this.#readings.length - 1, seconds, replica);
  }

  /** The same for each reading that a chart shows, with its age. */
  series(seconds) {
    const now = this.#readings.at(-1).uptime;
    return this.#readings
      .map((reading, index) => ({ ...this.#at(index, seconds, "all"), age: now - reading.uptime }))
      .filter((point) => point.age <= SPAN_SECONDS);
  }

  #at(index, seconds, replica) {
    const end = this.#readings[index];
    const first = this.#readings.findIndex((each) => each.uptime >= end.uptime - seconds);
    const start = this.#readings[Math.max(0, Math.min(first, index - 1))];
    const grown = { generated: 0 };
    for (const [name, value] of Object.entries(end.totals[replica] ?? {})) {
      grown[name] = value - (start.totals[replica]?.[name] ?? 0);
    }
    return { ...end, ...grown, seconds: end.uptime - start.uptime };
  }
}
