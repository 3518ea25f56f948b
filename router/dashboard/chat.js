// A small chat. It calls /v1 as any client does, so it needs an API key if clients do.

import { call } from "./api.js";
import { byId, make, setText, showList } from "./dom.js";

const MAX_TOKENS = 512;
const log = byId("conversation");
let messages = [];
let answering = null; // the AbortController of the answer that is being written

function add(role, text) {
  const line = log.appendChild(make("p", role, text));
  log.scrollTop = log.scrollHeight;
  return line;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

async function answer(asked, line, signal) {
  const request = { model: byId("chat-model").value, messages: asked, max_tokens: MAX_TOKENS, stream: true };
  const options = { method: "POST", body: JSON.stringify(request), signal };
  let content = "";
  for await (const event of events(await call("v1/chat/completions", byId("api-key").value.trim(), options))) {
    if (event.error) throw new Error(event.error.message);
    content += event.choices[0]?.delta?.content ?? "";
    line.textContent = content || "…";
    log.scrollTop = log.scrollHeight;
  }
  return { role: "assistant", content };
}

async function send(content) {
  const asked = [...messages, { role: "user", content }];
  add("user", content);
  const line = add("assistant", "…");
  answering = new AbortController();
  setText(byId("send"), "Stop");
  log.ariaBusy = "true";
  try {
    messages = [...asked, await answer(asked, line, answering.signal)];
  } catch (error) {
    if (line.textContent === "…") line.remove();
    if (error.name !== "AbortError") {
      add("error", error.message);
      byId("message").value ||= content;
    }
    if (error.status === 401) {
      byId("api-key-row").hidden = false;
      byId("api-key").focus();
    }
  }
  answering = null;
  setText(byId("send"), "Send");
  log.ariaBusy = "false";
}

export function offerModels(models) {
  const names = models.filter((model) => (model.kind ?? "generate") === "generate").map((model) => model.name);
  showList(byId("chat-model"), names, String, (name) => new Option(name, name));
}

byId("chat").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = byId("message").value.trim();
  if (answering) {
    answering.abort();
  } else if (content) {
    byId("message").value = "";
    send(content);
  }
});

byId("clear").addEventListener("click", () => {
  answering?.abort();
  messages = [];
  log.replaceChildren();
});
