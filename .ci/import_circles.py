"""Fails if the top-level modules of a crate import each other in a circle, or too much is hidden from the docs.

Cargo already refuses a circle of crates. A name that a crate's root passes on counts for the module that defines
it. Tests and comments do not count.
"""

import graphlib
import re
import subprocess
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_HIDDEN = 20

# For each module, the modules that it names, each with one place where it does.
Imports = dict[str, dict[str, str]]


def code_of(file: Path) -> str:
    """A file without its comments and its tests."""
    text = file.read_text().split("#[cfg(test)]\nmod tests {")[0]
    return re.sub(r'"(?:\\.|[^"\\])*"|\'"\'|//[^\n]*', "", text, flags=re.DOTALL)


def paths_in(tree: str) -> Iterator[list[str]]:
    """`a::{b, c::d}` gives `[a, b]` and `[a, c, d]`. After `as`, the new name is the last part."""
    path: list[str] = []
    starts = [0]
    for token in [*re.findall(r"\w+|[{},*]", tree), ","]:
        if token == "{":
            starts.append(len(path))
        elif token in ",}":
            if len(path) > starts[-1]:
                yield path
            path = path[: starts[-1]]
            if token == "}":
                starts.pop()
                path = path[: starts[-1]]
        elif token != "as":
            path = [*path, token]


def paths_of(code: str) -> Iterator[list[str]]:
    for tree in re.findall(r"\buse ([^;]*);", code):
        yield from paths_in(tree)
    for path in re.findall(r"\b(?:crate|super)(?:::\w+)+", code):
        yield path.split("::")


def imports_of(source: Path) -> Imports:
    root = code_of(source / "lib.rs")
    modules = set(re.findall(r"\bmod (\w+);", root))
    homes = {module: module for module in modules}
    for path in paths_of(root):
        home = path[1] if path[0] in ("self", "crate") else path[0]
        if home in modules:
            homes.setdefault(path[-1], home)

    imports: Imports = {module: {} for module in modules}
    for file in sorted(source.rglob("*.rs")):
        place = [part for part in file.relative_to(source).with_suffix("").parts if part != "mod"]
        if place[0] not in modules or place[-1] == "tests":
            continue
        for path in paths_of(code_of(file)):
            start = 1 if path[0] == "crate" else len(place)
            is_from_root = path[0] == "crate" or path[:start] == ["super"] * start
            used = homes.get(path[start]) if is_from_root and len(path) > start else None
            if used is not None and used != place[0]:
                imports[place[0]].setdefault(used, f"{file.relative_to(ROOT)}: {path[-1]}")
    return imports


def circle_in(imports: Imports) -> list[str]:
    """The imports that form one circle, or none."""
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        circle = reversed(error.args[1])
        return [f"{user} -> {used} ({imports[user][used]})" for user, used in pairwise(circle)]
    return []


def main() -> int:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.rs"]
    names = subprocess.run(listing, cwd=ROOT, check=True, capture_output=True, text=True).stdout.splitlines()
    files = [ROOT / name for name in names if (ROOT / name).exists()]
    problems = []
    for root in files:
        if root.match("src/lib.rs") and (circle := circle_in(imports_of(root.parent))):
            problems.append("\n  ".join([f"a circle in {root.parent.relative_to(ROOT)}:", *circle]))
    hidden = sum(file.read_text().count("#[doc(hidden)]") for file in files)
    if hidden > MOST_HIDDEN:
        problems.append(f"{hidden} items are #[doc(hidden)], and at most {MOST_HIDDEN} may be")
    print("\n".join(problems) or f"no circles, and {hidden} hidden items")
    return len(problems) > 0


if __name__ == "__main__":
    sys.exit(main())
