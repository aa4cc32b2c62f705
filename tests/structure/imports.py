#!/usr/bin/env python3
"""Checks that no import runs upwards, between crates or inside one. It takes the crates to check; by default, all."""

import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import tomllib

CRATES = Path(__file__).resolve().parents[2] / "crates"
ROLES = {"collector", "broker", "negotiator", "schedd", "startd", "web"}
MAY_IMPORT_ROLES = {"master", "simulation", "bench", "doctor", "eyrie"}
WITHOUT_IO = {"classad", "job", "queue", "store", "matchmaker", "why", "incidents", "support"}
# The ClassAd language is recursive: a value can hold expressions, and a function can parse and evaluate one.
RECURSIVE = {"classad": {"expr", "value", "eval", "functions", "syntax", "operator", "number", "time"}}


def crate_faults(crate):
    dependencies = set(tomllib.loads((crate / "Cargo.toml").read_text()).get("dependencies", {}))
    if crate.name not in MAY_IMPORT_ROLES:
        yield from (f"imports the role {role}" for role in sorted(ROLES) if f"eyrie-{role}" in dependencies)
    if crate.name in WITHOUT_IO:
        yield from (f"imports {name}, and must do no I/O" for name in sorted(dependencies & {"tokio", "eyrie-daemon"}))


def code_of(path):
    """The file without its comments and its tests."""
    code = re.split(r"#\[cfg\(test\)\]\n(?:pub\(crate\) )?mod \w+ \{", path.read_text())[0]
    return re.sub(r"(?m)^\s*//.*", "", code)


def first_names(code, prefix):
    """The first name of each path that starts with `prefix`, also within braces."""
    for match in re.finditer(rf"(?<![\w:$]){prefix}::(\w+|\{{[^;]*\}}(?=;))", code):
        group = match[1].removeprefix("{").removesuffix("}")
        while "{" in group:
            group = re.sub(r"\{[^{}]*\}", "", group)
        yield from (name for item in group.split(",") for name in re.findall(r"^\s*(\w+)", item))


def module_faults(crate):
    """A module, with all below it, is one node. What the crate's root itself defines is the node `root`."""
    source = crate / "src"
    root = next((path for path in (source / "lib.rs", source / "main.rs") if path.exists()), None)
    if not root:
        return
    modules = {path.stem for path in source.glob("*.rs")} - {root.stem}
    home = {module: module for module in modules}
    for module, names in re.findall(r"(?m)^(?:pub\S* )?use (?:crate::|self::)?(\w+)::([^;]*);", code_of(root)):
        home |= dict.fromkeys(set(re.findall(r"\w+", names)) - modules, module if module in modules else None)
    own_code = re.sub(r"(?m)^pub\S* use [^;]*;", "", code_of(root))
    imports = {"root": {module for module in modules if re.search(rf"\b{module}::", own_code)}}
    imports["root"] |= {module for name, module in home.items() if module and re.search(rf"\b{name}\b(?!;)", own_code)
                        and name not in modules}
    for path in source.rglob("*.rs"):
        parts = path.relative_to(source).with_suffix("").parts
        if path != root and not any("tests" in part for part in parts):
            prefix = "(?:crate|super)" if len(parts) == 1 else "crate"
            targets = {home.get(name, "root") for name in first_names(code_of(path), prefix)}
            imports.setdefault(parts[0], set()).update(targets - {parts[0], None})
    group = RECURSIVE.get(crate.name, set())
    if group:
        imports["the language"] = set().union(*(imports.pop(module) for module in group)) - group
        imports = {module: {"the language" if target in group else target for target in targets}
                   for module, targets in imports.items()}
    while True:
        try:
            TopologicalSorter({module: sorted(targets) for module, targets in sorted(imports.items())}).prepare()
            return
        except CycleError as error:
            cycle = error.args[1][::-1]
            yield "these modules import each other: " + " -> ".join(cycle)
            upward = cycle.index("root", 1) if "root" in cycle else -1
            imports[cycle[upward - 1]].discard(cycle[upward])


def main():
    crates = [CRATES / name for name in sys.argv[1:]] or sorted(CRATES.iterdir())
    faults = [f"{crate.name}: {fault}" for crate in crates for fault in (*crate_faults(crate), *module_faults(crate))]
    print(*faults, sep="\n", end="\n" if faults else "")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
