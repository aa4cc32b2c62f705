// Chooses the view from the page's address, and keeps it up to date.

import { overview } from "./overview.js";
import { queue } from "./queue.js";
import { slots } from "./slots.js";
import { jobs, workers } from "./why.js";

const VIEWS = new Map(Object.entries({ overview, slots, queue, jobs, workers }));
const REFRESH_MILLISECONDS = 2000;
const find = (selector) => document.querySelector(selector);

/** A view has `elements`, and may have `update`, which gets each new summary. */
let view;
let summary;

/** Gets one route of the API, with the token if the user has given one. */
async function ask(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value !== null && value !== undefined);
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`api/v1/${path}?${new URLSearchParams(given)}`, { headers });
  const answer = await response.json();
  if (response.ok) return answer;
  if ([401, 403].includes(response.status)) showLogin(token && answer.error);
  throw new Error(answer.error);
}

function showLogin(refusal) {
  Object.assign(find("#refusal"), { hidden: !refusal, textContent: refusal });
  find("#login").hidden = false;
  find("main").hidden = true;
}

function openView() {
  const [wanted, query] = location.hash.slice(1).split(/\?(.*)/);
  const name = VIEWS.has(wanted) ? wanted : "overview";
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === `#${name}` ? "page" : null;
  view = VIEWS.get(name)(ask, new URLSearchParams(query));
  find("main").replaceChildren(...view.elements);
  if (summary) refresh();
}

async function refresh() {
  try {
    summary = await ask("summary");
    document.title = `${summary.name} · Eyrie`;
    find("#pool").textContent = summary.name;
    find("#version").textContent = summary.version;
    Object.assign(find("#notice"), { hidden: !summary.notice, textContent: summary.notice });
    await view.update?.(summary);
    Object.assign(find("#pulse"), { className: "live", textContent: "live" });
  } catch (error) {
    Object.assign(find("#pulse"), { className: "", textContent: error instanceof TypeError ? "no connection" : "no data" });
  }
}

find("#login").onsubmit = (event) => {
  event.preventDefault();
  // A header can hold nothing else, and neither does a token.
  sessionStorage.setItem("token", event.target.token.value.replace(/[^\w.=-]/g, ""));
  event.target.reset();
  find("#login").hidden = true;
  find("main").hidden = false;
  openView();
  refresh();
};
addEventListener("hashchange", openView);
openView();
while (true) {
  if (!document.hidden && find("#login").hidden) await refresh();
  await new Promise((wake) => setTimeout(wake, REFRESH_MILLISECONDS));
}
