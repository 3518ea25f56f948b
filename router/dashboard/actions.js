// Runs the buttons that change something, and says for a moment what came of it.
// A refusal that lasts is shown by the banner or under its model, for as long as it lasts.

import { admin } from "./api.js";
import { refreshSoon } from "./connection.js";
import { byId, setText } from "./dom.js";

const SHOWN_MS = 8000;
const outcome = byId("outcome");
let timer;
let hadProblem = false; // at the last refresh

function say(text, isError = false) {
  setText(outcome, text);
  outcome.classList.toggle("error", isError);
  outcome.hidden = !text;
  clearTimeout(timer);
  timer = setTimeout(() => (outcome.hidden = true), SHOWN_MS);
}

function summary({ models, needs_restart: fixed }) {
  const lines = models.filter((change) => change.action !== "unchanged").map((change) => `${change.name}: ${change.action}`);
  if (fixed.length) lines.push(`Not applied until a restart: ${fixed.join(", ")}`);
  return lines.join("\n") || "Nothing had to change.";
}

// A button that is only marked as disabled keeps the keyboard's focus.
export async function act(button, path) {
  if (button.ariaDisabled === "true" || button.ariaBusy === "true") return;
  button.ariaBusy = "true";
  say("");
  setTimeout(refreshSoon, 100); // an unload answers only when it is over, and shows as draining first
  try {
    say(summary(await admin(path, { method: "POST" })));
  } catch (error) {
    // The top of the page already says so if the router is gone, or if the key no longer works.
    if (error.status && error.status !== 401) say(error.message, true);
  }
  button.ariaBusy = "false";
  refreshSoon();
}

export function clearStaleOutcome({ config_error: refusal, models }) {
  const hasProblem = Boolean(refusal) || models.some((model) => model.problem);
  if (hadProblem && !hasProblem && outcome.classList.contains("error")) say("");
  hadProblem = hasProblem;
}

byId("reload-file").addEventListener("click", ({ currentTarget }) => act(currentTarget, "reload"));
