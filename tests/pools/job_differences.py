"""Where a job on Eyrie may differ from one on stock. Each entry is a row of docs/differences.md, which gives the reason."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass

from job_scenarios import JobScenario


@dataclass
class Difference:
    row: str
    # Whether it concerns this job, given stock's facts.
    applies: Callable[[JobScenario, dict], bool]
    # Patterns for the details of the facts that may differ.
    facts: str
    # A pattern for events of stock's that Eyrie logs otherwise or not at all, and what it logs.
    events: tuple[str, str] = ("^$", "")

    def covers(self, fact):
        return any(fnmatch.fnmatchcase(fact.split(": ", 1)[1], pattern.strip()) for pattern in self.facts.split(","))

    def rewrite(self, events):
        return re.sub(*self.events, "".join(f"{event}\n" for event in events)).splitlines()


def has_event(stock, text):
    return any(event.startswith(text) for event in stock["events: order"])


def has_fact(stock, detail, value):
    return any(name.endswith(f": {detail}") and seen == value for name, seen in stock.items())


def is_held_by_shadow(job, _):
    return job.commands.keys() & {"periodic_hold", "allowed_job_duration", "allowed_execute_duration"}


def has_remap_with_space(job, _):
    return job.spools and "two words =" in job.commands.get("transfer_output_remaps", "")


TRANSFER_FIGURES = "bytessent, transferoutputstats, spooledoutputfiles"

DIFFERENCES = [
    Difference("Variables of HTCondor's own machinery", lambda job, stock: True,
               "_CONDOR_ANCESTOR_N, _CONDOR_CHIRP_CONFIG, _CHIRP_DELAYED_UPDATE_PREFIX, CONDOR_SECURITY_SESSION"),
    Difference("A hold of a running job by its policy", is_held_by_shadow, "numholds*, numvacates*"),
    Difference("Death by a signal, after an earlier run that exited", lambda job, stock: has_fact(stock, "exitbysignal", "true"),
               "exitcode"),
    Difference("An input is missing", lambda job, stock: job.lost_input,
               "bytesrecvd, transferinputstats, transferout*, numoutputtransferstarts, jobcurrent*transfer*date",
               (r"FILE_TRANSFER Type=5\n(REMOTE_ERROR)", r"\1")),
    Difference("A named output is missing", lambda job, stock: has_fact(stock, "holdreasoncode", 12),
               f"{TRANSFER_FIGURES}, transferoutfinished, std???mtime, activationexecutionduration",
               (r"REMOTE_ERROR HoldReasonCode=13", "REMOTE_ERROR HoldReasonCode=12")),
    Difference("Files that were saved at an eviction",
               lambda job, stock: job.commands.get("when_to_transfer_output") == "ON_EXIT_OR_EVICT",
               f"{TRANSFER_FIGURES}, state, transferintermediate"),
    Difference("A spooled job's input folders", lambda job, stock: job.spools and job.commands.get("transfer_input_files"),
               "transferintermediate, bytesrecvd"),
    Difference("A spooled job's remap of a name with a space", has_remap_with_space,
               "two words, one-word, submit_transferoutputremaps"),
]
