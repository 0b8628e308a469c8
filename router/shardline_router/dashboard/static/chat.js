// The chat box: one conversation, streamed through /admin/chat.

import { byId, counted, create, duration, fill, joined, number } from "./view.js";

const TEMPERATURE = 0.7;

let messages = [];
let answering = null; // the AbortController of the answer that is being read

export function forgetChat() {
  answering?.abort();
  messages = [];
  byId("turns").replaceChildren();
  byId("no-turns").hidden = false;
}

/** Turns the chat to this model, if it can chat. */
export function chatWith(name) {
  const select = byId("chat-model");
  if ([...select.options].some((option) => option.value === name)) select.value = name;
}

/** The choice shows once there is more than one: each model that generates, and then its adapters. */
export function offerModels(models) {
  const select = byId("chat-model");
  const names = models
    .filter((model) => model.task === "generate" && model.status !== "removing")
    .flatMap((model) => [model, ...model.adapters].map((each) => each.name));
  byId("chat").hidden = names.length === 0;
  if (JSON.stringify(names) === JSON.stringify([...select.options].map((option) => option.value))) return;
  const chosen = select.value;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  select.hidden = names.length < 2;
}

/** `call` is `fetch`, with the key. */
export function startChat(call) {
  const box = byId("message");
  byId("clear").addEventListener("click", forgetChat);
  // The first click of a double click has already turned Send into Stop, or Stop into Send.
  byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!answering) byId("ask").requestSubmit();
  });
  byId("ask").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (answering) return answering.abort();
    const question = box.value;
    if (!question.trim()) return;
    box.value = "";
    box.focus();
    answering = new AbortController();
    byId("send").textContent = "Stop";
    const lost = !(await ask(call, question, answering.signal));
    if (lost && !box.value) box.value = question;
    answering = null;
    byId("send").textContent = "Send";
  });
}

/** Only a turn that has an answer joins the conversation. Returns false if this one should be asked again. */
async function ask(call, question, signal) {
  const turn = create("turn");
  const turns = byId("turns");
  const answer = turn.querySelector(".answer").appendChild(new Text());
  const conversation = messages; // "New chat" may replace it meanwhile
  const asked = { role: "user", content: question };
  const following = (change) => {
    const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
    change();
    if (atEnd) turns.scrollTop = turns.scrollHeight;
  };
  fill(turn, { question });
  byId("no-turns").hidden = true;
  turn.ariaBusy = "true";
  turns.append(turn);
  turns.scrollTop = turns.scrollHeight;

  const began = performance.now();
  let first, usage, finish, id, error;
  try {
    const response = await call("admin/chat", {
      method: "POST",
      signal,
      body: JSON.stringify({
        model: byId("chat-model").value,
        messages: [...conversation, asked],
        temperature: TEMPERATURE,
        stream: true,
        stream_options: { include_usage: true },
      }),
    });
    id = response.headers.get("X-Request-Id");
    if (!response.ok) throw new Error((await response.json().catch(() => null))?.error?.message ?? `HTTP ${response.status}`);
    const replicas = [];
    for await (const event of events(response)) {
      if (event.replica) {
        if (event.replica !== replicas.at(-1)) replicas.push(event.replica);
        following(() => fill(turn, { replica: `replica ${replicas.join(", then ")}` }));
        continue;
      }
      if (event.error) throw new Error(event.error.message);
      first ??= performance.now();
      usage = event.usage ?? usage;
      finish = event.choices[0]?.finish_reason ?? finish;
      const { reasoning, content } = event.choices[0]?.delta ?? {};
      following(() => {
        if (reasoning) turn.querySelector(".reasoning").append(reasoning);
        answer.appendData(content ?? "");
      });
    }
  } catch (failure) {
    if (!signal.aborted) error = failure instanceof TypeError ? "The connection to the router failed." : failure.message;
  }
  if (!error && answer.data) conversation.push(asked, { role: "assistant", content: answer.data });

  const speed = usage?.completion_tokens > 1 && (usage.completion_tokens - 1) / ((performance.now() - first) / 1000);
  const cached = usage?.prompt_tokens_details.cached_tokens;
  following(() => fill(turn, {
    error: error ?? "",
    cached: usage ? `${number(cached)} of ${number(usage.prompt_tokens)} prompt tokens cached` : "",
    timing: joined(
      signal.aborted && "stopped",
      finish === "length" && "the context is full",
      usage && counted(usage.completion_tokens, "token") + (speed ? ` at ${number(speed)}/s` : ""),
      first && `first in ${duration((first - began) / 1000)}`,
    ),
    id: id ?? "",
  }));
  turn.ariaBusy = "false";
  return conversation !== messages || conversation.includes(asked);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer was complete.");
    const parts = (rest + value).split("\n");
    rest = parts.pop();
    for (const line of parts) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
      if (line.startsWith(": replica ")) yield { replica: line.slice(10) };
    }
  }
}
