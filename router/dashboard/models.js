// The table of models, with rates worked out from the router's running totals, and its buttons.

import { admin } from "./api.js";
import { byId, fromTemplate, setText, showList } from "./dom.js";

const SAMPLES = 60;
const RATE_SAMPLES = 3;
const histories = new WeakMap(); // by row: the last minute's totals

// A button that is only marked as disabled keeps the keyboard's focus.
async function act(button, path, what) {
  if (button.ariaDisabled === "true") return;
  const outcome = byId("outcome");
  button.ariaBusy = button.ariaDisabled = "true";
  outcome.className = "muted";
  setText(outcome, `${what}…`);
  try {
    const { models, needs_restart: fixed } = await admin(path, { method: "POST" });
    const lines = models.map((change) => `${change.name}: ${change.action}`);
    if (fixed.length) lines.push(`not applied until a restart: ${fixed.join(", ")}`);
    setText(outcome, lines.join(" · "));
  } catch (error) {
    outcome.className = "error";
    setText(outcome, error.message);
  }
  button.ariaBusy = button.ariaDisabled = "false";
}

function newRow({ name }) {
  const row = fromTemplate("model");
  histories.set(row, []);
  for (const button of row.querySelectorAll("button")) {
    const path = `models/${encodeURIComponent(name)}/${button.value}`;
    button.ariaLabel = `${button.textContent} ${name}`;
    button.addEventListener("click", () => act(button, path, button.ariaLabel));
  }
  return row;
}

function rateAt(history, index) {
  const [from, to] = [history[Math.max(0, index - RATE_SAMPLES)], history[index]];
  return from === to ? 0 : (to.generation_tokens - from.generation_tokens) / (to.clock - from.clock);
}

// The mean of the last minute, or of all requests if there was none in it.
function firstToken(history) {
  const last = history.at(-1);
  const none = { first_tokens: 0, first_token_seconds: 0 };
  const since = last.first_tokens > history[0].first_tokens ? history[0] : none;
  const count = last.first_tokens - since.first_tokens;
  if (!count) return "–";
  const seconds = (last.first_token_seconds - since.first_token_seconds) / count;
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`;
}

function updateRow(row, model, clock) {
  const history = histories.get(row);
  if (model.generation_tokens < history.at(-1)?.generation_tokens) history.length = 0; // a new router
  if (history.push({ ...model, clock }) > SAMPLES) history.shift();
  const rates = history.map((_, index) => rateAt(history, index));
  const ready = model.engines.filter((engine) => engine.state === "ready").length;
  const cells = {
    name: model.name,
    error: model.last_error ? `Last error: ${model.last_error}` : "",
    warning: [...new Set(model.engines.flatMap((engine) => engine.warnings))].map((text) => `Warning: ${text}`).join("\n"),
    state: model.draining ? `${model.state}, draining` : model.state,
    engines: ready === model.engines.length ? ready : `${ready} of ${model.engines.length}`,
    running: model.running,
    waiting: model.waiting,
    rate: Math.round(rates.at(-1)),
    "first-token": firstToken(history),
    restarts: model.restarts,
  };
  for (const [name, text] of Object.entries(cells)) setText(row.querySelector(`.${name}`), text);
  row.querySelector(".state").dataset.word = model.draining ? "draining" : model.state;

  const top = Math.max(1, ...rates);
  const points = rates.map((rate, index) => `${SAMPLES - rates.length + index},${20 - (20 * rate) / top}`);
  row.querySelector("polyline").setAttribute("points", points.join(" "));

  const asleep = ["unloaded", "failed"].includes(model.state);
  const useless = { reload: false, load: !asleep, unload: asleep };
  for (const button of row.querySelectorAll("button")) {
    button.ariaDisabled = String(button.ariaBusy === "true" || useless[button.value]);
  }
}

export function showModels(models, clock) {
  showList(byId("models"), models, (model) => model.name, newRow, (row, model) => updateRow(row, model, clock));
}

byId("reload-file").addEventListener("click", ({ target }) => act(target, "reload", target.textContent));
