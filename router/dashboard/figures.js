// A model's throughput, latency and memory: each as it is now, and as a chart.

import { drawChart, newChart } from "./chart.js";
import { duration, size, whole } from "./format.js";
import { HOUR, samplesOf } from "./history.js";

const RATE_SECONDS = 3;
const MEAN_SECONDS = 60;
const recent = new WeakMap(); // by element: the model's totals at each refresh of the last minute

// A router that has just started would otherwise draw everything in the last few pixels.
export function chartSpan({ time, started }) {
  const minutes = Math.ceil((new Date(time) - new Date(started)) / 60_000);
  return Math.min(HOUR, 60 * Math.max(2, minutes));
}

function remember(element, model, clock) {
  const totals = (recent.get(element) ?? []).filter((each) => clock - each.clock <= MEAN_SECONDS);
  const hasRestarted = ["generation_tokens", "prompt_tokens"].some((name) => model[name] < totals.at(-1)?.[name]);
  recent.set(element, [...(hasRestarted ? [] : totals), { ...model, clock }]);
  return recent.get(element);
}

function rate(totals, name) {
  const last = totals.at(-1);
  const first = totals.findLast((each) => last.clock - each.clock >= RATE_SECONDS) ?? totals[0];
  return last.clock > first.clock ? (last[name] - first[name]) / (last.clock - first.clock) : null;
}

// The mean of the last minute, or of all requests if there was none in it.
function mean(totals, seconds, count) {
  const [first, last] = [totals[0], totals.at(-1)];
  if (last[count] > first[count]) return (last[seconds] - first[seconds]) / (last[count] - first[count]);
  return last[count] ? last[seconds] / last[count] : null;
}

export function showFigures(element, model, shares, overview) {
  if (!element.children.length) element.append(...["throughput", "latency", "memory"].map(newChart));
  const span = chartSpan(overview);
  const totals = remember(element, model, overview.clock);
  const sum = (name) => shares.reduce((bytes, share) => bytes + share[name], 0);
  const points = (name) =>
    samplesOf(model.name)
      .map((sample) => [overview.clock - sample.clock, sample[name]])
      .filter(([age, value]) => age <= span && value !== null);
  const crashes = overview.timeline
    .filter((each) => each.report && each.model === model.name)
    .map((each) => ({ ...each, age: (new Date(overview.time) - new Date(each.time)) / 1000 }))
    .filter((crash) => crash.age <= span);

  const onlyReads = ["embed", "rerank", "classify"].includes(model.kind);
  const throughput = onlyReads
    ? { title: "Input tokens/s", now: rate(totals, "prompt_tokens"), points: points("prompt_rate") }
    : { title: "Tokens/s", now: rate(totals, "generation_tokens"), points: points("generation_rate") };
  // A command that has streamed nothing has no first tokens to measure.
  const latency = onlyReads || (model.answers && !model.first_tokens)
    ? { title: "Answer time", now: mean(totals, "answer_seconds", "answers"), points: points("answer_seconds") }
    : { title: "First token", now: mean(totals, "first_token_seconds", "first_tokens"), points: points("first_token_seconds") };
  const memory = { title: "Memory", now: sum("used_bytes"), points: points("memory_bytes"), limit: sum("reserved_bytes") };
  const figures = [{ ...throughput, format: whole }, { ...latency, format: duration }, { ...memory, format: size }];
  figures.forEach((figure, index) => drawChart(element.children[index], figure, span, crashes));
}
