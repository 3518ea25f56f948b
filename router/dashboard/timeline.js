// Crashes and changes, newest first. A crash opens its report.

import { admin } from "./api.js";
import { byId, make, showList } from "./dom.js";

function when(text) {
  const date = new Date(text);
  const today = date.toDateString() === new Date().toDateString();
  const time = make("time", "", today ? date.toLocaleTimeString() : date.toLocaleString());
  time.dateTime = text;
  return time;
}

function newItem({ time, model, kind, text, report }) {
  const word = make("span", "kind", kind);
  word.dataset.word = kind;
  const item = make("li", "", when(time), word, make("span", "", make("strong", "", model), " ", text));
  if (report) {
    const button = item.appendChild(make("button", "", "Report"));
    button.ariaLabel = `Report of the crash of ${model}`;
    button.addEventListener("click", () => openReport(report));
  }
  return item;
}

function heldLine(held) {
  const sizes = `${held.prompt_tokens ?? "?"} prompt tokens, ${held.generated_tokens} generated`;
  const prompt = held.prompt === null ? "" : `\n  ${JSON.stringify(held.prompt)}`;
  return `${held.request_id ?? held.id}: ${sizes}, strikes: ${held.strikes}${prompt}`;
}

function describe(report) {
  const node = report.node ? `, on ${report.node}` : "";
  const facts = {
    Model: `${report.model} (generation ${report.generation}, pid ${report.pid}${node})`,
    Time: new Date(report.time).toLocaleString(),
    Cause: report.cause,
    Verdict: report.verdict,
    Report: report.id,
  };
  const texts = {
    "Requests that it held": report.requests.map(heldLine).join("\n"),
    Stacks: report.stacks,
    "End of its output": report.output,
  };
  return [
    make("dl", "", ...Object.entries(facts).flatMap(([term, fact]) => [make("dt", "", term), make("dd", "", fact)])),
    ...Object.entries(texts).flatMap(([title, text]) => (text.trim() ? [make("h3", "", title), make("pre", "", text)] : [])),
  ];
}

async function openReport(id) {
  const parts = await admin(`crashes/${encodeURIComponent(id)}`).then(describe, (error) => [
    make("p", "error", error.message),
  ]);
  byId("report-body").replaceChildren(...parts);
  byId("report").showModal();
}

export function showTimeline(happenings) {
  showList(byId("timeline"), happenings.toReversed(), JSON.stringify, newItem);
}

byId("close-report").addEventListener("click", () => byId("report").close());
