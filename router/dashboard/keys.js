// What each named API key has used since the router started.

import { byId, fill, fromTemplate, showList } from "./dom.js";
import { plural, whole } from "./format.js";

function limits(key) {
  return [
    key.priority && key.priority !== "normal" && `${key.priority} priority`,
    key.models && `only ${key.models.join(", ") || "no model"}`,
    key.max_concurrent && `${whole(key.max_concurrent)} at a time`,
    key.tokens_per_minute && `${plural(key.tokens_per_minute, "token")} a minute`,
  ].filter(Boolean).join(" · ");
}

function updateRow(row, key) {
  fill(row, { name: key.name ?? "Without a named key", limits: limits(key) });
  for (const cell of row.querySelectorAll("td")) {
    const count = key[cell.dataset.field];
    fill(cell, { count: count === undefined ? "–" : whole(count) });
  }
}

export function showKeys(keys) {
  const isUsed = (key) => key.answered || key.failed || key.generation_tokens;
  byId("usage").hidden = !keys.some((key) => key.name);
  showList(byId("keys"), keys.filter((key) => key.name || isUsed(key)), (key) => key.name, () => fromTemplate("key"), updateRow);
}
