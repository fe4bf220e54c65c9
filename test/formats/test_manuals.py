"""The names and the code that each release's manual showed still work. `write_manual.py` stored them."""

import inspect
import json
import pkgutil
import re

import pytest

from test.helpers import PAGES, ROOT, python_blocks

MANUALS = {
    int(path.stem.partition("_")[2]): json.loads(path.read_text(encoding="utf-8"))
    for path in (ROOT / "test/fixtures").glob("manual_*.json")
}


def pages_to_run():
    """Each old page, up to its last block that neither today's manual nor a later release's runs."""
    covered = {block for page in PAGES for block in python_blocks(page)}
    for release in sorted(MANUALS, reverse=True):
        for name, blocks in MANUALS[release]["pages"].items():
            if new := [position for position, block in enumerate(blocks) if block not in covered]:
                covered.update(blocks)
                yield pytest.param(blocks[: new[-1] + 1], id=f"{release}-{name}")


@pytest.mark.parametrize("blocks", list(pages_to_run()))
def test_the_code_of_an_old_page_runs(blocks, run_cells):
    run_cells("the old page", blocks)


def lost(path, arguments):
    """The name if it is gone, or else those of its arguments that can no longer be passed as they were."""
    try:
        value = pkgutil.resolve_name(f"gpytorch_degp.{path}")
    except AttributeError:
        owner, _, name = f"gpytorch_degp.{path}".rpartition(".")
        kinds = getattr(pkgutil.resolve_name(owner), "__mro__", ())  # It may now be an attribute of each instance.
        return [] if any(name in inspect.get_annotations(kind) for kind in kinds) else [path]
    if not arguments:
        return []
    today = inspect.signature(value).parameters
    positional = [name for name, each in today.items() if each.kind <= each.POSITIONAL_OR_KEYWORD and name != "self"]
    any_keyword = any(each.kind == each.VAR_KEYWORD for each in today.values())
    return [
        f"{path}.{name.lstrip('*')}"
        for position, name in enumerate(arguments.split())
        if not (name[1:] in today or any_keyword if name.startswith("*") else name in positional[position:][:1])
    ]


@pytest.mark.parametrize("release", sorted(MANUALS))
def test_a_name_in_an_old_reference_still_exists_or_has_an_upgrade_step(release):
    gone = [name for path, arguments in MANUALS[release]["names"].items() for name in lost(path, arguments)]
    changelog = ROOT / "CHANGELOG.md"
    code = re.findall(r"`([^`]+)`", changelog.read_text(encoding="utf-8")) if gone else []
    mentioned = set(re.findall(r"\w+", " ".join(code)))
    assert [name for name in gone if not set(name.split(".")[-2:]) <= mentioned] == []


def test_lost_names_and_arguments_are_noticed():
    assert lost("fit", "model likelihood data *epochs") == []
    assert lost("fit", "likelihood *passes") == ["fit.likelihood", "fit.passes"]
    assert lost("History.nothing", "") == ["History.nothing"]
