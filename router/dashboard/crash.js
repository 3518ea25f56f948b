// The dialog that tells a crash as a story. It follows the report while that still changes.

import { admin } from "./api.js";
import { byId, fill, fromTemplate, showList } from "./dom.js";
import { sentence } from "./format.js";
import { fate, idOf, theWait, verdict, whatDied, whereItWas } from "./story.js";

const dialog = byId("report");
let routerStarted = null;
let followed = null; // the id of the report on screen, while it may still change

function show(report) {
  const isOver = new Date(report.time) < routerStarted;
  fill(dialog, {
    error: "",
    died: whatDied(report),
    cause: sentence(report.cause),
    verdict: verdict(report, isOver),
    wait: theWait(report, isOver),
    stacks: report.stacks.trim(),
    output: report.output.trim(),
    "report-id": report.id,
  });
  showList(byId("held"), report.requests, (held) => `${report.id} ${report.requests.indexOf(held)}`, () => fromTemplate("request"), (item, held) => {
    const [word, text] = fate(held, report, isOver);
    const prompt = held.prompt === null ? "" : JSON.stringify(held.prompt);
    fill(item, { kind: word, id: idOf(held), key: held.key && `key ${held.key}`, fate: text, place: whereItWas(held), prompt });
    item.querySelector(".kind").dataset.word = word;
  });
  byId("story").hidden = false;
  const isOpen = (held) => ["waiting", "running"].includes(held.outcome);
  if (isOver || (report.recovery_seconds !== null && report.verdict !== "pending" && !report.requests.some(isOpen))) followed = null;
}

async function load(id) {
  try {
    const report = await admin(`crashes/${encodeURIComponent(id)}`);
    if (id === followed) show(report);
  } catch (error) {
    if (id === followed) fill(dialog, { error: error.message });
  }
}

export function openStory(id) {
  followed = id;
  byId("story").hidden = true;
  fill(dialog, { error: "" });
  dialog.showModal();
  load(id);
}

export function updateStory({ started }) {
  routerStarted = new Date(started);
  if (dialog.open && followed) load(followed);
}

byId("close-report").addEventListener("click", () => dialog.close());
