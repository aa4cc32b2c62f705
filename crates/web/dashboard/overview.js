// The pool at a glance, and over time.

import { Chart } from "./chart.js";
import { bar, card, largest, link, make, number, pending, seconds, STATES, stateTint, table } from "./elements.js";
import { tallies } from "./why.js";

const SPANS = [["15 min", 900], ["3 h", 3 * 3600], ["24 h", 24 * 3600]];
const TINTS = ["blue", "green", "amber", "violet", "teal", "pink", "olive", "red"];
const ACTIVITIES = ["updates", "handshakes", "queries", "matching", "ccb", "housekeeping", "forwarding", "accounts", "other"];
const ROWS = 8;
/** Rates are averaged over so many seconds, or one join would be a spike. */
const RATE_SECONDS = 20;

export function overview(ask, parameters) {
  const [, span] = SPANS.find(([, span]) => span === Number(parameters.get("span"))) ?? SPANS[0];
  const choice = ([label, own]) =>
    make("button", { ariaPressed: `${own === span}`, onclick: () => location.hash = `overview?span=${own}` }, label);
  const tiles = Array.from({ length: 6 }, () => make("div.tile"));
  const charts = {
    states: new Chart("Slots by state"),
    sites: new Chart("Slots by site"),
    churn: new Chart("Joins and departures", { stacked: false }),
    jobs: new Chart("Jobs"),
    cpu: new Chart("The manager's CPU", { format: (cores) => `${number(100 * cores)}%`, least: 0.004 }),
    cycles: new Chart("Negotiation cycles", { format: seconds, least: 0.004 }),
  };
  const lists = { sites: make("div"), submitters: make("div"), shares: make("div") };
  const refusals = pending(async () => tallies((await ask("why/worker")).refusals.slice(0, ROWS), "No worker was refused."));
  let samples = [];

  async function update(summary) {
    const fresh = (await ask("history", { span, after: samples.at(-1)?.time })).samples;
    const latest = samples.at(-1)?.time ?? 0;
    samples = [...samples, ...fresh.filter(({ time }) => time > latest)].filter(({ time }) => time >= summary.time - span);
    figures(summary).forEach(([label, figure, remark], at) => tiles[at].replaceChildren(label, make("strong", {}, figure), remark));
    plot(charts, samples, summary);
    for (const [name, list] of Object.entries(tables(summary))) {
      if (!list.isEqualNode(lists[name].firstChild)) lists[name].replaceChildren(list);
    }
    await refusals.refresh();
  }

  const elements = [
    ...tiles,
    make("div.controls", {}, SPANS.map(choice)),
    card("third", "Slots by state", "", charts.states.element),
    card("third", "Slots by site", "the largest", charts.sites.element),
    card("third", "Joins and departures", "workers a minute", charts.churn.element),
    card("third", "Queues", "jobs", charts.jobs.element),
    card("third", "Negotiation", "time for a cycle", charts.cycles.element),
    card("third", "The manager's CPU", "of one core", charts.cpu.element),
    card("third", "Sites", "slots by state", lists.sites),
    card("third", "Submitters", "jobs", lists.submitters),
    card("third", "Shares", "slot weight; the mark is the quota", lists.shares),
    card("whole", "Refusals", link("workers", {}, "all causes and fixes"), refusals),
  ];
  return { elements, update };
}

function figures({ slots, states, workers, sites, cpus, jobs, schedds, cycle, memory_bytes, connections }) {
  const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
  return [
    ["Slots", number(slots), `${number(Math.round(100 * states.Claimed / (slots || 1)))}% claimed`],
    ["Workers", number(workers), `${counted(cpus, "core")} at ${counted(sites.length, "site")}`],
    ["Running jobs", number(jobs.running), counted(schedds, "schedd")],
    ["Idle jobs", number(jobs.idle), `${number(jobs.held)} held`],
    [
      "Last cycle",
      cycle ? seconds(cycle.seconds) : "–",
      cycle ? `${number(cycle.matches + cycle.matches_on_change)} matched` : "no negotiator has run",
    ],
    ["The manager's memory", `${number(memory_bytes / 1e6)} MB`, counted(connections, "connection")],
  ];
}

function plot(charts, samples, summary) {
  const times = samples.map(({ time }) => time);
  const series = (name, tint, read) => ({ name, tint, values: samples.map(read) });
  const rate = (read) => (sample, at) => {
    const earlier = samples[Math.max(0, Math.min(at - 1, times.findLastIndex((time) => time <= sample.time - RATE_SECONDS)))];
    return Math.max(0, read(sample) - read(earlier)) / Math.max(RATE_SECONDS, sample.time - earlier.time);
  };
  const isShown = ({ values }, at) => at < 2 || values.some((value) => value > 0);
  charts.states.show(times, STATES.map((state) => series(state, stateTint(state), ({ states }) => states[state])).filter(isShown));

  // By name, so that two sites of one size do not keep swapping colours.
  const names = summary.sites.slice(0, 6).map(({ site }) => site).sort();
  const count = (sample, site) => Object.hasOwn(sample.sites, site) ? sample.sites[site] : 0;
  charts.sites.show(times, names.map((site, at) => series(site, TINTS[at], (sample) => count(sample, site))));
  charts.churn.show(times, [
    series("Joins", "green", rate(({ joins }) => 60 * joins)),
    series("Departures", "amber", rate(({ departures }) => 60 * departures)),
    series("Refusals", "red", rate(({ refusals }) => 60 * refusals)),
  ]);
  const statuses = [["Running", "blue"], ["Idle", "amber"], ["Held", "red"]];
  charts.jobs.show(times, statuses.map(([name, tint]) => series(name, tint, ({ jobs }) => jobs[name.toLowerCase()])).filter(isShown));
  charts.cycles.show(times, [series("Last cycle", "violet", ({ cycle_seconds }) => cycle_seconds ?? 0)]);
  const use = (name, at) => series(name, TINTS[at] ?? "grey", rate(({ cpu_seconds }) => cpu_seconds[name]));
  charts.cpu.show(times, ACTIVITIES.map(use).filter(isShown));
}

function tables({ sites, submitters, groups, users }) {
  const ofSite = ({ site, slots, states }) => [
    link("slots", { search: site }, site),
    bar(STATES.map((state) => [states[state], stateTint(state)]), sites[0].slots),
    slots,
  ];
  const shares = [...groups.filter(({ name, in_use }) => name !== "<none>" || groups.length > 1 && in_use > 0), ...users].slice(0, ROWS);
  const most = largest(shares.flatMap(({ in_use, quota }) => [in_use, quota ?? 0]));
  const ofShare = ({ name, in_use, quota }) => [
    make("span", { title: name }, name.split("@")[0]),
    bar([[in_use, quota === null ? "blue" : "violet"]], most, quota),
    in_use,
    quota ?? "",
  ];
  const ofSubmitter = ({ name, running, idle, held }) => [link("slots", { search: name }, name), running, idle, held];
  return {
    sites: table(["Site", "=", "#Slots"], sites.slice(0, ROWS).map(ofSite), "No worker has joined."),
    submitters: table(["Submitter", "#Running", "#Idle", "#Held"], submitters.slice(0, ROWS).map(ofSubmitter), "Nobody has jobs."),
    shares: table(["Group or user", "=", "#In use", "#Quota"], shares.map(ofShare), "Nobody has an account yet."),
  };
}
