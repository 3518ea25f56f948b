// Crashes and changes, newest first. A crash opens its story.

import { openStory } from "./crash.js";
import { byId, fill, fromTemplate, showList } from "./dom.js";
import { moment } from "./format.js";

function newItem({ time, model, kind, text, report, count }) {
  const item = fromTemplate("happening");
  const button = item.querySelector("button");
  fill(item, { kind, model, text, repeats: count > 1 ? `${count} times` : "" });
  item.querySelector(".kind").dataset.word = kind;
  item.querySelector("time").dateTime = time;
  button.ariaLabel = `Report of the crash of ${model}`;
  button.addEventListener("click", () => openStory(report));
  if (!report) button.remove();
  return item;
}

export function showTimeline(happenings) {
  // The time is written again, because it gains its date at midnight.
  showList(byId("timeline"), happenings.toReversed(), JSON.stringify, newItem, (item, { time }) => fill(item, { when: moment(time) }));
}
