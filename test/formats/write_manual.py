"""Stores the code and the names that a release's manual shows.

Run it once for each release, from a checkout of that release, with the release's number:

    PYTHONPATH=. python path/to/test/formats/write_manual.py 3
"""

import argparse
import inspect
import json
import pkgutil
import re
from pathlib import Path

PACKAGE = "gpytorch_degp"
RESULTS = ("Prediction", "TargetDistribution", "ConformalEstimator")
"""Classes that a user is given and never builds."""


def arguments(value):
    """The names of a function's or a class's arguments, with a star before those that are keywords only."""
    own = inspect.isfunction(value) or (inspect.isclass(value) and inspect.isfunction(value.__init__))
    names = []
    for name, argument in inspect.signature(value).parameters.items() if own else ():
        if name != "self" and argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            names.append(f"*{name}" if argument.kind == argument.KEYWORD_ONLY else name)
    return " ".join(name for name in names if not name.lstrip("*").startswith("_"))


def shown(path, inherited=()):
    """What a reference page shows for one entry: it, and its own public members that have a docstring."""
    value = pkgutil.resolve_name(f"{PACKAGE}.{path}")
    yield path, "" if path.endswith(RESULTS) else arguments(value)
    for name, member in vars(value).items() if inspect.isclass(value) or inspect.ismodule(value) else ():
        if name.startswith("_"):
            continue
        if inspect.ismodule(value):
            if getattr(member, "__module__", None) == value.__name__ and callable(member) and member.__doc__:
                yield f"{path}.{name}", arguments(member)
        elif hasattr(type(member), "__get__") and member.__doc__ and "Alias for field" not in member.__doc__:
            yield f"{path}.{name}", arguments(getattr(value, name))
    for name in inherited:
        yield f"{path}.{name}", arguments(getattr(value, name))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=int)
    release, names, pages = parser.parse_args().release, {}, {}
    for page in [Path("README.md"), *sorted(Path("docs").rglob("*.md"))]:
        text = page.read_text(encoding="utf-8")
        if blocks := re.findall(r"^```python\n(.*?)^```", text, flags=re.DOTALL | re.MULTILINE):
            pages[page.name] = blocks
        for path, options in re.findall(rf"^::: {PACKAGE}\.(\S+)\n((?: .*\n)*)", text, flags=re.MULTILINE):
            names.update(shown(path, re.findall(r"\w+", options.partition("inherited_members:")[2])))
    target = Path(__file__).parents[1] / "fixtures" / f"manual_{release}.json"
    target.write_text(json.dumps({"names": names, "pages": pages}, indent=1, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    main()
