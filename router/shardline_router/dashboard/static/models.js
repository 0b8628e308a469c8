// Draws the table of models, and the buttons that change the chosen one.

import { byId, fill, list, number, part, showState, weightsOf } from "./view.js";

export function forgetModels() {
  byId("models").replaceChildren();
}

/** `chosen` is the model that the rest of the page describes. */
export function showModels(models, chosen) {
  for (const [row, model] of list(byId("models"), "model-row", models, (each) => each.name)) {
    const ready = model.replicas.filter((each) => each.state === "ready" && each.role === "decode").length;
    const range = model.min_replicas < model.max_replicas ? `:${model.max_replicas}` : "";
    showState(row, model.status);
    fill(row, {
      name: model.name,
      task: model.task,
      replicas: `${ready} of ${model.min_replicas}${range}`,
      weights: weightsOf(model),
      requests: number(model.open_requests),
    });
    part(row, "state").title = model.error ?? (model.status === "idle" ? "It starts on its next request." : "");
    part(row, "name").title = model.source;
    row.ariaCurrent = model.name === chosen.name;
  }
  byId("actions").querySelector('[data-action="sleep"]').hidden = chosen.asleep;
  byId("actions").querySelector('[data-action="wake"]').hidden = !chosen.asleep;
}
