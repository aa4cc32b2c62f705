// The views of `eyrie why`: a job, idle cores, and workers.

import { badge, bar, card, clock, form, largest, link, make, number, pending, quiet, table } from "./elements.js";

const TINTS = ["amber", "violet", "teal", "pink", "olive", "red", "blue", "green"];

export function jobs(ask, parameters) {
  const id = parameters.get("id");
  const schedd = parameters.get("schedd");
  const answer = id === null ? null : pending(async () => job(await ask("why/job", { id, schedd })));
  const fields = { id: "Job, such as 12.0", schedd: "Schedd, if there are several" };
  const elements = [
    card("whole", "Why is a job not running?", "eyrie why job", form("jobs", parameters, fields, "Ask"), answer),
    card("whole", "Why are cores idle?", "eyrie why idle", pending(async () => idle(await ask("why/idle")))),
  ];
  return { elements };
}

function job({ job, submitter, reason, explanation, suggestions, slots, job_clauses, slot_clauses, notes }) {
  const whose = submitter ? ` of ${submitter}` : "";
  const tint = ["running", "matched", "completed"].includes(reason) ? "green" : "amber";
  const row = ({ clause, within, removes, alone, job_values }) => [
    [make("code", {}, clause), ...Object.entries(job_values).map(([name, value]) => make("div.quiet.code", {}, `${name} = ${value}`))],
    within,
    bar([[removes, "red"]], slots.examined),
    removes,
    alone,
  ];
  const clauses = (title, counts) =>
    counts.length ? [make("h3", {}, title), table(["Clause", "In", "=", "#Removes", "#Alone"], counts.map(row))] : [];
  return [
    make("p.verdict", {}, make("strong", {}, `Job ${job}${whose} `), badge(reason, tint)),
    make("p", {}, explanation),
    slots &&
    quiet(
      `Of ${number(slots.examined)} slots, the job accepts ${number(slots.accepted_by_job)}, and ${number(slots.matching)} accept it too.`,
    ),
    suggestions.length ? make("h3", {}, "The smallest changes") : null,
    ...suggestions.map(({ text }) => make("p", {}, text)),
    ...clauses("The job's clauses", job_clauses),
    ...clauses("The slots' clauses", slot_clauses),
    ...notes.map(quiet),
  ];
}

function idle({ idle_cores, total_cores, idle_jobs, causes, sites, multipliers, notes }) {
  const names = Object.keys(causes).sort((a, b) => causes[b] - causes[a]);
  const tint = (at) => TINTS[at] ?? "grey";
  const most = largest(sites.map((site) => site.idle_cores));
  const row = (site) => [
    link("slots", { search: `${site.site} Unclaimed` }, site.site),
    bar(names.map((name, at) => [site.causes[name] ?? 0, tint(at)]), most),
    site.idle_cores,
    ...names.map((name) => site.causes[name] ?? ""),
  ];
  return [
    make("p", {}, `${number(idle_cores)} of ${number(total_cores)} cores are idle, and ${number(idle_jobs)} jobs wait.`),
    make("div.controls", {}, names.map((name, at) => badge(`${name} ${number(causes[name])}`, tint(at)))),
    ...multipliers.map(({ attributes, advice }) =>
      make("p", {}, make("strong", {}, `Autoclusters multiply by ${attributes.join(" × ")}. `), advice)
    ),
    table(["Site", "=", "#Idle cores", ...names.map((name) => `#${name}`)], sites.slice(0, 100).map(row), ""),
    ...notes.map(quiet),
  ];
}

export function workers(ask, parameters) {
  const name = parameters.get("name");
  const answer = pending(async () => {
    const { refusals, losses, slots, left_out } = await ask("why/worker", { name });
    const list = name === null ? tallies : events;
    const fixes = new Map([...refusals, ...losses].map(({ cause, fix }) => [cause, fix]));
    return [
      name === null ? null : make("p", {}, link("slots", { search: name }, `The collector lists ${number(slots)} of its slots.`)),
      make("h3", {}, "Refused"),
      list(refusals, "No refusal is on record."),
      make("h3", {}, "Lost"),
      list(losses, "No loss is on record."),
      left_out ? quiet(`And ${number(left_out)} more.`) : null,
      ...(fixes.size ? [make("h3", {}, "What to do"), table(["Cause", "Fix"], [...fixes])] : []),
    ];
  });
  const search = form("workers", parameters, { name: "Host name, slot name or address" }, "Ask");
  // A question about one worker takes a pass over the pool.
  return {
    elements: [card("whole", "Why is a worker missing?", "eyrie why worker", search, answer)],
    update: () => name ?? answer.refresh(),
  };
}

const cause = ({ cause }) =>
  badge(cause, ["expired", "died", "ccb_lost"].includes(cause) ? "amber" : cause === "ccb_closed" ? "grey" : "red");

export function tallies(rows, ifEmpty) {
  const who = ({ host, address }) => link("workers", { name: host ?? address ?? "" }, host ?? address ?? "");
  const row = (sum) => [cause(sum), sum.site, sum.hosts, sum.count, clock(sum.time), who(sum), sum.detail];
  return table(["Cause", "Site", "#Hosts", "#Count", "Latest", "From", "What happened"], rows.map(row), ifEmpty);
}

function events(rows, ifEmpty) {
  const row = (event) => [cause(event), event.address, event.count, clock(event.first_time), clock(event.time), event.detail];
  return table(["Cause", "Address", "#Count", "First", "Latest", "What happened"], rows.map(row), ifEmpty);
}
