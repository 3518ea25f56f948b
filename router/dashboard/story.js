// Puts a crash report into sentences. `isOver` says that the router which wrote it has ended.

import { duration, moment, plural, sentence, whole } from "./format.js";

const VERDICTS = [
  [/^no request: /, "No request was to blame: "],
  [/^no culprit: /, "No request was found to be at fault: "],
  [/^unresolved: /, "The cause was not traced to a request, because "],
];

export const idOf = (held) => held.request_id ?? held.id;

export function whatDied(report) {
  const node = report.node ? ` on ${report.node}` : "";
  const doing = report.while_loading ? "it was loading" : `it held ${report.requests.length ? plural(report.requests.length, "request") : "no request"}`;
  const generation = report.generation ? `, generation ${report.generation}` : ""; // it has none until it serves
  return `An engine of ${report.model}${node} (pid ${report.pid ?? "unknown"}${generation}) ended at ${moment(report.time)}, while ${doing}.`;
}

export function verdict(report, isOver) {
  if (report.verdict === "pending") {
    return isOver ? "The router ended before it had a verdict." : "The router is finding out whether a request caused it.";
  }
  const culprits = report.requests.filter((held) => report.convicted.includes(held.id)).map(idOf);
  if (report.convicted.length) {
    return `Replaying each suspect alone showed what crashes the engine: request ${(culprits.length ? culprits : report.convicted).join(", ")}.`;
  }
  return sentence(VERDICTS.reduce((text, [start, words]) => text.replace(start, words), report.verdict));
}

export function theWait(report, isOver) {
  const waits = report.requests.map((held) => held.waited_seconds).filter(Number.isFinite);
  const waiting = report.requests.filter((held) => held.outcome === "waiting").length;
  const sentences = [
    Number.isFinite(report.recovery_seconds)
      ? `A new engine was ready after ${duration(report.recovery_seconds)}.`
      : "The report does not record a new engine in its place.",
  ];
  if (waits.length) sentences.push(`The longest that a client waited was ${duration(Math.max(...waits))}.`);
  if (waiting && !isOver) sentences.push(`${plural(waiting, "request")} ${waiting === 1 ? "is" : "are"} still waiting.`);
  return sentences.join(" ");
}

export function whereItWas(held) {
  if (held.kind === "validate") return "The request was waiting in the queue. The engine held only this early check of it.";
  if (held.prompt_tokens === null) return "The engine had not yet accepted it.";
  return `At the crash it had ${plural(held.prompt_tokens, "prompt token")}, and had generated ${whole(held.generated_tokens)}.`;
}

// Returns a word for the request's fate, and a sentence.
export function fate(held, report, isOver) {
  const hasWaited = Number.isFinite(held.waited_seconds);
  const after = hasWaited ? ` after ${duration(held.waited_seconds)}` : "";
  const total = held.final_tokens ? ` with ${plural(held.final_tokens, "token")}` : "";
  const wentOn = `It went on${after}`;
  const hasGoneOn = held.final_tokens > held.generated_tokens;
  const error = `an error with status ${held.error_status}`;
  switch (held.outcome) {
    case "finished":
      return ["finished", hasWaited ? `${wentOn}, and finished${total}.` : "It had already finished."];
    case "running":
      return ["resumed", isOver ? `${wentOn}. The router ended before it did.` : `${wentOn}, and is still running.`];
    case "left":
      if (!hasWaited) return ["left", "Its client had already left."];
      return ["left", hasGoneOn ? `${wentOn}, until its client left.` : `Its client left${after}.`];
    case "failed":
      if (report.convicted.includes(held.id)) return ["convicted", `It caused the crash, and got ${error}${after}.`];
      return ["failed", hasGoneOn ? `${wentOn}, and later got ${error}.` : `It got ${error}${after}.`];
    case "waiting":
      return isOver ? ["unknown", "It was still waiting when the router ended."] : ["waiting", "It is waiting to go on."];
    default:
      return ["unknown", "This report is from a version that did not record what became of it."];
  }
}
