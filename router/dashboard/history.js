// The page's copy of the router's samples. After the first call it asks only for new ones.

import { admin } from "./api.js";

export const HOUR = 3600;
let router = null; // when the one that took these samples started
let samples = new Map(); // by model, oldest first
let newest = null; // the clock of the last sample
let sampleSeconds = 0;

export const samplesOf = (name) => samples.get(name) ?? [];

export async function updateHistory({ started, clock }, signal) {
  if (started !== router) [router, samples, newest] = [started, new Map(), null];
  if (newest !== null && clock < newest + sampleSeconds) return;
  const news = await admin(newest === null ? "history" : `history?after=${newest}`, { signal });
  const kept = (name) => samplesOf(name).filter((sample) => clock - sample.clock < HOUR);
  samples = new Map(news.models.map((model) => [model.name, [...kept(model.name), ...model.samples]]));
  newest = news.models[0]?.samples.at(-1)?.clock ?? newest;
  sampleSeconds = news.sample_seconds;
}
