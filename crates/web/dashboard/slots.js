// Searching the slots, and one slot's whole ad.

import { attributes, badge, card, form, link, make, number, pending, quiet, stateTint, table } from "./elements.js";

const PAGE_ROWS = 50;
/** A search takes a pass over the pool, so only every so many summaries bring a new one. */
const SUMMARIES_PER_REFRESH = 3;

export function slots(ask, parameters) {
  const name = parameters.get("name");
  const content = pending(() => name === null ? page(ask, parameters) : wholeAd(ask, name));
  const fields = { search: "Name, site, user or state", constraint: "Constraint, such as Cpus > 4 && HasSingularity" };
  const elements = [card("whole", name ?? "Slots", "", name === null ? form("slots", parameters, fields, "Search") : null, content)];
  let summaries = 0;
  return { elements, update: () => ++summaries % SUMMARIES_PER_REFRESH === 0 && content.refresh() };
}

async function page(ask, parameters) {
  const filters = Object.fromEntries([...parameters].filter(([name]) => ["search", "constraint", "after"].includes(name)));
  const { total, next, ads } = await ask("slots", { ...filters, limit: PAGE_ROWS });
  const row = (ad) => [
    link("slots", { name: shown(ad.Name) }, shown(ad.Name)),
    ad.EyrieSite,
    badge(shown(ad.State), stateTint(ad.State)),
    ...[ad.Activity, ad.SlotType, ad.Cpus, ad.Memory, ad.RemoteUser].map(shown),
  ];
  const headings = ["Name", "Site", "State", "Activity", "Type", "#Cores", "#MiB", "User"];
  const found = quiet(`${number(total)} ${total === 1 ? "slot" : "slots"}`);
  return [found, table(headings, ads.map(row), ""), next && make("p", {}, link("slots", { ...filters, after: next }, "Next page →"))];
}

async function wholeAd(ask, name) {
  // In the daemons' syntax a backslash escapes only a quote.
  const { ads: [ad] } = await ask("slots", { constraint: `Name =?= "${name.replaceAll('"', '\\"')}"`, attributes: "*" });
  if (!ad) return make("p", {}, "This slot is not in the pool. ", link("workers", { name }, "Ask why."));
  return [make("p", {}, link("workers", { name }, "Refusals and losses of its worker")), attributes(ad)];
}

const shown = (value) => typeof value === "object" && value !== null ? JSON.stringify(value) : `${value ?? ""}`;
