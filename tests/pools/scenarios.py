"""Random pools and policies, each fixed by a seed.

Stock breaks some ties by the order of its hash tables or by the clock, so a scenario has none: priority factors differ,
slots and groups are totally ordered, and a user at two schedds has the same jobs at both.
"""

import random
from dataclasses import dataclass, field

from cedar import Expression, assignments
from console import claimed_by, free_slot

USUAL_SEEDS = range(48)

FACTORS = [101, 139, 211, 307, 467, 601, 997, 1499, 2203, 4001]
USERS = ["ada", "ben", "cyd", "dee", "eli", "fay", "gus"]
LIMITS = ["matlab", "db:2", "matlab, db", "big.a", "big.b:0.5", "other", Expression('strcat("site.", TARGET.Site)')]
PREEMPTION_REQUIREMENTS = [
    "RemoteUserPrio > SubmitterUserPrio * 1.2",
    "RemoteUserPrio > SubmitterUserPrio * 1.2",
    "RemoteUserPrio > SubmitterUserPrio && MY.Site == \"east\"",
    "RemoteUserResourcesInUse > SubmitterUserResourcesInUse + 2",
    "true",
]
RECLAIM_QUOTA = "SubmitterGroupResourcesInUse < SubmitterGroupQuota && RemoteGroupResourcesInUse > RemoteGroupQuota"


@dataclass
class Scenario:
    knobs: dict = field(default_factory=dict)
    factors: dict = field(default_factory=dict)
    floors: dict = field(default_factory=dict)
    ceilings: dict = field(default_factory=dict)
    slots: list = field(default_factory=list)
    # By schedd: a list of (user, count, attributes), and a list of (user, weight).
    idle: dict = field(default_factory=lambda: {"one": [], "two": []})
    running: dict = field(default_factory=lambda: {"one": [], "two": []})

    def config(self):
        return "".join(f"{name} = {value}\n" for name, value in self.knobs.items())

    def __str__(self):
        plain = free_slot("")
        lines = [self.config(), f"factors {self.factors}", f"floors {self.floors}", f"ceilings {self.ceilings}", ""]
        lines += ["; ".join(assignments({name: value for name, value in slot.items() if plain.get(name) != value}))
                  for slot in self.slots]
        lines += [""] + [f"schedd {schedd}: {count} for {user}: {'; '.join(assignments(job))}"
                         for schedd, requests in self.idle.items() for user, count, job in requests]
        return "\n".join(lines)


def generate(seed):
    return _Author(seed).scenario


class _Author:
    def __init__(self, seed):
        self.random, self.scenario = random.Random(seed), Scenario()
        self.knobs = self.scenario.knobs
        # The low bits choose the main policies, so any 16 seeds in a row have every mix of them.
        self.grouped, self.limited, self.preempting, self.weighted = (bool(seed >> bit & 1) for bit in range(4))
        self.ranking = self.preempting and self.chance(0.5)
        self.groups = self.name_groups() if self.grouped else []
        self.users = self.add_users()
        self.homes = {user: self.pick(["one"], ["one"], ["two"], ["one", "two"]) for user in self.users}
        self.add_slots()
        self.add_jobs()
        self.order_slots()
        if self.grouped:
            self.set_quotas()
        if self.limited:
            self.set_limits()
        self.set_preemption()
        self.sometimes(0.25, "NEGOTIATOR_USE_SLOT_WEIGHTS", False)
        self.avoid_faults_of_stock()

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def sometimes(self, probability, knob, value):
        if self.chance(probability):
            self.knobs[knob] = value

    def name_groups(self):
        groups = []
        for top in ["bio", "chem", "phys"][:self.pick(2, 3)]:
            groups += [top] + [f"{top}.{child}" for child in self.pick([], [], ["x"], ["x", "y"])]
        return groups

    def add_users(self):
        scenario = self.scenario
        names = USERS[:self.random.randint(3, len(USERS))]
        for name, factor in zip(names, self.random.sample(FACTORS, len(names))):
            group = self.pick(*self.groups) + "." if self.groups and self.chance(0.85) else ""
            scenario.factors[f"{group}{name}@pool.example"] = factor
        if self.chance(0.4):
            for bounds in (scenario.floors, scenario.ceilings):
                for user in self.random.sample(list(scenario.factors), self.pick(1, 2)):
                    bounds[user] = self.random.randint(2, 8)
        return list(scenario.factors)

    def add_slots(self):
        busy = self.pick(0.4, 0.6, 0.9) if self.preempting else self.pick(0, 0.2, 0.5)
        kinds = self.pick(["static"], ["static", "static", "partitionable"], ["static", "static", "consuming"],
                          ["static", "partitionable", "consuming"]) if self.weighted else ["static"]
        for number in range(self.random.randint(12, 36)):
            name, kind = f"slot1@node{number}", self.pick(*kinds)
            machine = {"Site": self.pick("east", "west"), "Speed": self.random.randint(1, 4)}
            if self.chance(0.15):
                machine["Requirements"] = Expression('TARGET.Project =!= "fire"')
            if self.ranking and self.chance(0.4):
                machine["Rank"] = Expression('ifThenElse(TARGET.Project =?= "ice", 1, 0)')
            if kind == "static":
                self.add_slot(name, machine, self.pick(1, 1, 2, 4) if self.weighted else 1, self.chance(busy))
                continue
            self.add_slot(name, machine | self.partitionable(kind), self.pick(2, 4, 8), False)
            if self.chance(busy):
                self.add_slot(name.replace("@", "_1@"), machine | {"DynamicSlot": True}, self.pick(1, 2), True)

    def partitionable(self, kind):
        attributes = {"PartitionableSlot": True, "MachineResources": "Cpus Memory Disk"}
        if kind == "consuming":
            attributes |= {"ConsumptionCpus": Expression("TARGET.RequestCpus"), "ConsumptionDisk": 1,
                           "ConsumptionMemory": Expression(f"quantize(TARGET.RequestMemory, {{{self.pick(256, 2048)}}})")}
        return attributes

    def add_slot(self, name, attributes, cpus, claimed):
        slot = free_slot(name, Cpus=cpus, Memory=cpus * 1024, **attributes)
        if claimed:
            user = self.pick(*self.users, self.users[-1], self.users[-1])
            slot |= claimed_by(user)
            self.scenario.running[self.homes[user][0]].append((user, cpus))
            if self.chance(0.15):
                slot["RetirementTimeRemaining"] = 600
            if "Rank" in attributes and self.chance(0.3):
                slot["CurrentRank"] = 1.0
            if self.limited and self.chance(0.2):
                slot["ConcurrencyLimits"] = self.pick("matlab", "db:2", "big.a")
        self.scenario.slots.append(slot)

    def add_jobs(self):
        for user in self.users:
            for _ in range(self.pick(0, 1, 1, 2, 2, 3) if user != self.users[0] else 2):
                needs = "TARGET.Cpus >= RequestCpus && TARGET.Memory >= RequestMemory"
                job = {"RequestCpus": self.pick(1, 1, 2, 4) if self.weighted else 1, "RequestMemory": self.pick(128, 1024),
                       "Requirements": Expression(needs + self.pick("", "", "", ' && TARGET.Site == "east"', " && TARGET.Speed > 2")),
                       "Rank": Expression(self.pick("0", "TARGET.Speed", "-TARGET.Speed")),
                       "Project": self.pick("ice", "fire", "air")}
                if self.limited and self.chance(0.6):
                    job["ConcurrencyLimits"] = self.pick(*LIMITS)
                count = self.pick(1, 2, 4, 7, 12, 25)
                for schedd in self.homes[user]:
                    self.scenario.idle[schedd].append((user, count, job))

    def order_slots(self):
        slots = self.scenario.slots
        for slot, place in zip(slots, self.random.sample(range(1, len(slots) + 1), len(slots))):
            slot["Place"] = place
        self.sometimes(0.5, "NEGOTIATOR_PRE_JOB_RANK", self.pick("0", 'MY.Site == "west"'))
        # The second leaves claimed slots to be ordered by the kind of preemption, then by PREEMPTION_RANK.
        self.knobs["NEGOTIATOR_POST_JOB_RANK"] = self.pick("MY.Place", "ifThenElse(isUndefined(MY.RemoteUser), MY.Place, 0)")
        self.knobs["PREEMPTION_RANK"] = "-MY.Place"

    def set_quotas(self):
        self.knobs["GROUP_NAMES"] = ", ".join(self.groups)
        size, dynamic = sum(slot["Cpus"] for slot in self.scenario.slots), self.pick(0, 0.5, 1)
        for group in self.groups:
            fraction = self.pick(0.1, 0.2, 0.25, 0.35, 0.5, 0.6)
            if self.chance(dynamic):
                self.knobs[f"GROUP_QUOTA_DYNAMIC_{group}"] = fraction
            else:
                self.knobs[f"GROUP_QUOTA_{group}"] = round(fraction * size / (1 + group.count(".")))
            self.sometimes(0.25, f"GROUP_ACCEPT_SURPLUS_{group}", self.chance(0.5))
            self.sometimes(0.08, f"GROUP_AUTOREGROUP_{group}", True)
        self.sometimes(0.5, "GROUP_ACCEPT_SURPLUS", True)
        self.sometimes(0.1, "GROUP_AUTOREGROUP", True)
        # Whole steps would leave it to stock's rounding errors whether a group gets 7 or 8.
        self.sometimes(0.25, "GROUP_QUOTA_ROUND_ROBIN_RATE", self.pick(1.013, 2.017, 5.003))
        self.sometimes(0.15, "GROUP_QUOTA_MAX_ALLOCATION_ROUNDS", 1)
        self.sometimes(0.2, "NEGOTIATOR_ALLOW_QUOTA_OVERSUBSCRIPTION", self.chance(0.5))
        self.sometimes(0.2, "NEGOTIATOR_STRICT_ENFORCE_QUOTA", False)
        self.sometimes(0.15, "NEGOTIATOR_USE_WEIGHTED_DEMAND", False)
        # By name, which is among the few things that stock knows of a claimed slot when preemption is off.
        self.sometimes(0.15, "NEGOTIATOR_SLOT_POOLSIZE_CONSTRAINT", '!regexp("[37]$", Name)')
        place = "0"
        for number, group in enumerate(self.random.sample(self.groups, len(self.groups)), 1):
            place = f'ifThenElse(AccountingGroup == "{group}", {number}, {place})'
        starvation = f"GroupResourcesInUse / (GroupQuota + 1.0) + {place} / 1009.0"
        self.knobs["GROUP_SORT_EXPR"] = f'ifThenElse(AccountingGroup == "<none>", 1000, {self.pick(place, starvation)})'

    def set_limits(self):
        self.knobs |= {"MATLAB_LIMIT": self.random.randint(1, 6), "DB_LIMIT": self.random.randint(3, 9),
                       "CONCURRENCY_LIMIT_DEFAULT_big": self.random.randint(1, 4), "site.east_LIMIT": self.random.randint(0, 3)}
        self.sometimes(0.5, "CONCURRENCY_LIMIT_DEFAULT", self.random.randint(2, 5))

    def set_preemption(self):
        if self.preempting:
            self.knobs["PREEMPTION_REQUIREMENTS"] = self.pick(*PREEMPTION_REQUIREMENTS, *[RECLAIM_QUOTA] * 3 * self.grouped)
            self.sometimes(0.3, "NEGOTIATOR_CONSIDER_EARLY_PREEMPTION", True)
        else:
            self.sometimes(0.5, "NEGOTIATOR_CONSIDER_PREEMPTION", False)

    def avoid_faults_of_stock(self):
        """Eyrie does not copy these."""
        jobs = [job for requests in self.scenario.idle.values() for *_, job in requests]
        # Its cache of candidates puts a carved slot last, whatever the ranks say, and crashes on a limit that depends on the slot.
        if (any("ConsumptionCpus" in slot for slot in self.scenario.slots)
                or any(isinstance(job.get("ConcurrencyLimits"), Expression) for job in jobs)):
            self.knobs["NEGOTIATOR_MATCHLIST_CACHING"] = False
        # Strict enforcement counts a group's earlier steps twice, and leaves it below its quota.
        if "GROUP_QUOTA_ROUND_ROBIN_RATE" in self.knobs:
            self.knobs["NEGOTIATOR_STRICT_ENFORCE_QUOTA"] = False
        # A job that names no limits is charged those of the job that it preempts.
        if self.limited and self.preempting:
            self.knobs["PLENTY_LIMIT"] = 1000
            for job in jobs:
                job.setdefault("ConcurrencyLimits", "plenty")
