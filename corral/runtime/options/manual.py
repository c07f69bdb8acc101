"""Generates `docs/reference/options.md` from the options that `table.py` declares.

To rewrite the page: python -m corral.runtime.options.manual
"""

import re
from pathlib import Path

from corral.runtime.options.declaration import Group, Kind, Option
from corral.runtime.options.table import OPTIONS

PAGE = Path("docs/reference/options.md")
COMMAND = "python -m corral.runtime.options.manual"

_INTRODUCTION = f"""\
<!-- Generated from corral/runtime/options/table.py by: {COMMAND} -->

# Options

These are the flags of `corral train`. Other commands share some of them, and
`corral COMMAND --help` lists each command's own flags too.

- **In Python**, each flag is a keyword of `corral.train`, with underscores: `--num-envs 4` is
  `num_envs=4`. `None` and `False` leave a flag out, except that `auto=False` is `--no-auto`.
- **YAML key** is the setting of the [configuration](configuration.md) that the flag overrides. A
  flag with a key under `default_settings` overrides that setting in every behaviour.
- **Kept** says whether a [resume](resuming.md#which-settings-a-resume-uses) keeps the flag if
  you do not give it again.
- A flag marked † is also a flag of `mlagents-learn`, and may be shortened in the same way, as in
  `--run=first`.

A setting takes its value from the last of these sources that has one:

1. corral's default.
2. The YAML file. A resume without a file uses the run's own `configuration.yaml`.
3. `--set`: first what a resumed run has kept, and then what you give now.
4. The other flags: first those that a resumed run has kept, and then those that you give now.

What you give now always replaces what was kept for the same setting. Last, `--auto` sets aside
the file's network size and hyperparameters, but not those that you gave with `--set`.
"""
_HEADINGS = ("Flag", "Meaning", "Default", "YAML key", "Kept", "Commands")
_FLAG = re.compile(r"--[a-z][a-z0-9-]*")


def render_page() -> str:
    tables = [_render_group(group) for group in Group if group is not Group.INTERNAL]
    return "\n".join([_INTRODUCTION, *tables])


def _render_group(group: Group) -> str:
    lines = [f"## {group.value}", "", _render_row(*_HEADINGS), "|---" * len(_HEADINGS) + "|"]
    lines += [_render_option(option) for option in OPTIONS.values() if option.group is group]
    return "\n".join(lines) + "\n"


def _render_option(option: Option) -> str:
    help_text = _FLAG.sub(r"`\g<0>`", option.help)
    train_first = sorted(option.commands, key=lambda command: (command != "train", command))
    return _render_row(
        _render_flag(option),
        f"{help_text} {option.details}".strip(),
        option.default or "",
        f"`{option.key}`" if option.key else "",
        "yes" if option.is_remembered else "",
        ", ".join(train_first),
    )


def _render_flag(option: Option) -> str:
    if option.kind is Kind.SWITCH_PAIR:
        return f"`{option.flag}`, `{option.negative_flag}`"
    # A bar would end the table's cell, so each alternative is written out.
    values = option.metavar.split("|") if option.metavar else [""]
    usages = [f"{option.flag} {value}".strip() for value in values]
    text = ", ".join(f"`{usage}`" for usage in usages)
    return f"{text} †" if option.is_from_mlagents else text


def _render_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8", newline="\n")
