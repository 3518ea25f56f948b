// Turns the chat's settings into fields of a request. An empty one is left to the model's defaults.

import { byId } from "./dom.js";

const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);

function tools() {
  const text = byId("tools").value.trim();
  return text ? [JSON.parse(text)].flat() : undefined;
}

export function requestFor(model, messages) {
  const system = byId("system").value.trim();
  return {
    model,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    reasoning_effort: byId("effort").value || undefined,
    tools: tools(),
  };
}

byId("tools").addEventListener("input", ({ target }) => {
  try {
    tools();
    target.setCustomValidity("");
  } catch (error) {
    target.setCustomValidity(`The tools are not valid JSON: ${error.message}`);
  }
});

// The browser can point at a wrong field only if that is visible.
byId("settings").addEventListener("invalid", () => (byId("settings").open = true), true);
