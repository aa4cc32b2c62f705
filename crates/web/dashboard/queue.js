// A schedd's totals and jobs, and one job's whole ad.

import { attributes, badge, card, form, link, make, number, pending, quiet, table } from "./elements.js";

const PAGE_ROWS = 50;
const MAX_SCHEDDS = 1000;
/** Each answer costs the schedd a pass over its queue, so only every so many summaries bring a new one. */
const SUMMARIES_PER_REFRESH = 5;
/** A slower answer than so many milliseconds is refreshed only on demand. */
const SLOW_MILLISECONDS = 1000;
const TINTS = {
  idle: "amber",
  running: "blue",
  held: "red",
  completed: "green",
  removed: "grey",
  transferring: "teal",
  suspended: "violet",
};
const TOTALS = ["jobs", "running", "idle", "held", "completed", "removed"];

export function queue(ask, parameters) {
  const schedd = parameters.get("schedd");
  const id = parameters.get("id");
  if (schedd === null) {
    return selfRefreshing(() => schedds(ask), (content) => [card("whole", "Schedds", "choose one to see its jobs", content)]);
  }
  if (id !== null) {
    return selfRefreshing(
      () => wholeAd(ask, schedd, id),
      (content) => [card("whole", `Job ${id}`, link("queue", { schedd }, schedd), content)],
    );
  }
  const tiles = TOTALS.map((name) => make("div.tile", {}, total(schedd, name), make("strong", {}, "–")));
  const show = (totals) => TOTALS.forEach((name, at) => tiles[at].lastChild.textContent = number(totals[name]));
  const fields = { owner: "Owner", status: ["Any status", ...Object.keys(TINTS)], constraint: "Constraint, such as RequestMemory > 1000" };
  const filter = form("queue", parameters, fields, "Filter", { schedd });
  const frame = (content) => [...tiles, card("whole", `Jobs of ${schedd}`, link("queue", {}, "all schedds"), filter, content)];
  return selfRefreshing(() => page(ask, parameters, show), frame);
}

/** A view that is drawn again while that is cheap, and never twice at once. */
function selfRefreshing(draw, frame) {
  let summaries = 0;
  let took = Infinity;
  const content = pending(() => {
    const start = performance.now();
    took = Infinity;
    return draw().finally(() => took = performance.now() - start);
  });
  return {
    elements: frame(content),
    update: () => void (++summaries % SUMMARIES_PER_REFRESH === 0 && took < SLOW_MILLISECONDS && content.refresh()),
  };
}

const total = (schedd, name) =>
  name === "jobs" ? link("queue", { schedd }, "All jobs") : link("queue", { schedd, status: name }, name[0].toUpperCase() + name.slice(1));

async function schedds(ask) {
  const { total, ads } = await ask("schedds", { limit: MAX_SCHEDDS });
  const count = (value) => typeof value === "number" ? value : "";
  const row = (
    ad,
  ) => [link("queue", { schedd: ad.Name }, `${ad.Name}`), ...[ad.TotalRunningJobs, ad.TotalIdleJobs, ad.TotalHeldJobs].map(count)];
  return [
    table(["Schedd", "#Running", "#Idle", "#Held"], ads.map(row), "No schedd has joined the pool."),
    total > ads.length ? quiet(`And ${number(total - ads.length)} more.`) : null,
  ];
}

async function page(ask, parameters, showTotals) {
  const filters = Object.fromEntries(
    [...parameters].filter(([name]) => ["schedd", "owner", "status", "constraint", "after"].includes(name)),
  );
  const { totals, jobs, next } = await ask("jobs", { ...filters, limit: PAGE_ROWS });
  const { after, ...first } = filters;
  showTotals(totals);
  const row = (job) => [
    link("queue", { schedd: filters.schedd, id: job.id }, job.id),
    job.owner && link("queue", { ...first, owner: job.owner }, job.owner),
    job.batch,
    status(job),
    moment(job.submitted),
    moment(job.status_since),
    job.cpus,
    job.gpus || null,
    job.memory,
    job.disk && Math.ceil(job.disk / 1024),
    make("span.long", {}, hostOrReason(filters.schedd, job)),
  ];
  const headings = ["Job", "Owner", "Batch", "Status", "Submitted", "Since", "#Cores", "#GPUs", "#MiB", "#Disk MiB", "Host or reason"];
  const pageLinks = [after && link("queue", first, "← First page"), next && link("queue", { ...first, after: next }, "Next page →")];
  return [table(headings, jobs.map(row), "No job matches."), make("p.pages", {}, pageLinks)];
}

async function wholeAd(ask, schedd, id) {
  const job = await ask("job", { schedd, id });
  return [
    make("p", {}, status(job), " ", hostOrReason(schedd, job)),
    job.withheld.length ? quiet(`Not shown, as it may hold secrets: ${job.withheld.join(", ")}.`) : null,
    attributes(job.ad),
  ];
}

function hostOrReason(schedd, { id, status, host, hold_reason }) {
  if (status === "idle") return link("jobs", { id, schedd }, "Why is it idle?");
  if (status === "held") return hold_reason;
  return host && Object.assign(link("slots", { name: host }, host.split("@").at(-1)), { title: host });
}

const status = (job) => badge(job.status ?? "unknown", TINTS[job.status] ?? "grey");

function moment(time) {
  const date = new Date(time * 1000);
  if (!time || isNaN(date)) return null;
  const brief = date.toLocaleString([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
  return make("time", { title: date.toString() }, brief);
}
