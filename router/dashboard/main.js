// Signs in, and redraws the page once a second.

import { admin } from "./api.js";
import { offerModels } from "./chat.js";
import { showDevices } from "./devices.js";
import { byId, setText } from "./dom.js";
import { showModels } from "./models.js";
import { showTimeline } from "./timeline.js";

const root = document.documentElement;

function say(text, isError) {
  setText(byId("connection"), text);
  byId("connection").classList.toggle("error", isError);
}

function showSignIn(needed) {
  const appears = needed && byId("sign-in").hidden;
  byId("sign-in").hidden = !needed;
  document.querySelector("main").hidden = byId("reload-file").hidden = needed;
  if (appears) byId("admin-key").focus();
}

async function refresh() {
  let overview;
  try {
    overview = await admin("overview", { signal: AbortSignal.timeout(5000) });
  } catch (error) {
    if (error.status === 401) {
      const tried = sessionStorage.getItem("adminKey") !== null;
      showSignIn(true);
      say(tried ? "That is not an admin key." : "Enter an admin key.", tried);
    } else {
      say(error.status ? error.message : "The router does not answer. Trying again…", true);
    }
    return;
  }
  showSignIn(false);
  say("Live", false);
  byId("config-error").hidden = !overview.config_error;
  setText(byId("config-error").querySelector("pre"), overview.config_error ?? "");
  showDevices(overview.devices, overview.models);
  showModels(overview.models, overview.clock);
  showTimeline(overview.timeline);
  offerModels(overview.models);
}

async function keepRefreshing() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(keepRefreshing, 1000);
  }
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("adminKey", byId("admin-key").value.trim());
  byId("admin-key").value = "";
  refresh();
});

byId("theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
});

root.dataset.theme = localStorage.getItem("theme") ?? "";
keepRefreshing();
