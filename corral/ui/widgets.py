"""The page's frame, and the parts that several views use. Users' text is only ever set as text."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from nicegui import context, ui

from corral.ui.formats import STATES, UNKNOWN_STATE, state_label
from corral.ui.guard import REMEMBER_PATH

_Data = TypeVar("_Data")
_PAGE_SIZE = 25
_NOTHING = object()  # None is valid data for a section.
_THEME_COOKIE = "corral-theme"
_TOGGLE_THEME = f"""() => {{
    Quasar.Dark.toggle();
    const theme = Quasar.Dark.isActive ? "dark" : "light";
    document.cookie = `{_THEME_COOKIE}=${{theme}}; max-age=31536000; path=${{path_prefix}}`;
}}"""
# The second click of a double click would undo Pause, or close the dialog that the first opened.
# Turning a table's pages quickly is no double click.
_IGNORE_SECOND_CLICKS = """<script>
    addEventListener("click", event => {
        const acts = event.target.closest("button, .q-item, .q-dialog__backdrop");
        if (event.detail > 1 && acts && !acts.closest(".q-table__bottom")) event.stopPropagation();
    }, {capture: true});
</script>"""
# Quasar's own headers sort only by mouse, and this one also sorts by the Enter key.
_HEADER_CELL = """
    <q-th :props="props" tabindex="0" @keyup.enter="$event.target.click()">
        {{ props.col.label }}
    </q-th>"""


@contextmanager
def page_frame(title: str, current: str) -> Iterator[None]:
    """Add the bar at the top, and enter the page's main area. `current` is the section's path."""
    ui.page_title(f"{title} \N{MIDDLE DOT} corral")
    ui.add_head_html(REMEMBER_PATH + _IGNORE_SECOND_CLICKS)
    ui.colors(primary="#2563eb", negative="#c62828")
    theme = context.client.request.cookies.get(_THEME_COOKIE, "")
    ui.dark_mode({"dark": True, "light": False}.get(theme))
    with ui.element("header").classes("bar"):
        ui.link("corral", "/").classes("brand")
        navigation({"Runs": "/", "Compare": "/compare"}, current, "Sections")
        toggle = ui.button(icon="contrast", color=None).on("click", js_handler=_TOGGLE_THEME)
        toggle.props('flat round dense aria-label="Switch between light and dark"')
    with box("page"):
        yield


def navigation(links: Mapping[str, str], current: str, label: str) -> None:
    with ui.element("nav").classes("tabs") as element:
        element.props["aria-label"] = label
        for text, target in links.items():
            item = ui.link(text, target)
            if target == current:
                item.props("aria-current=page")


def box(classes: str) -> ui.element:
    return ui.element("div").classes(classes)


def heading(text: str, level: int = 2) -> ui.label:
    return ui.label(text).classes(f"heading-{level}").props(f"role=heading aria-level={level}")


def hint(text: str) -> ui.label:
    return ui.label(text).classes("hint")


@contextmanager
def card(title: str = "", note: str = "") -> Iterator[ui.element]:
    with ui.element("section").classes("card") as element:
        if title:
            element.props["aria-label"] = title
            with box("card-title"):
                heading(title)
                if note:
                    hint(note)
        yield element


def button(text: str, icon: str, on_click: Callable[..., Any] | None = None) -> ui.button:
    element = ui.button(text, icon=icon, on_click=on_click, color=None)
    return element.props("flat no-caps no-wrap").classes("action")


def one_at_a_time(handler: Callable[[], Awaitable[object]]) -> Callable[[], Awaitable[None]]:
    """Ignore further presses while the first is still being carried out."""
    lock = asyncio.Lock()

    async def handle() -> None:
        if not lock.locked():
            async with lock:
                await handler()

    return handle


def search_box(label: str, on_change: Callable[[], None]) -> ui.input:
    element = ui.input(placeholder="Search", on_change=on_change)
    return element.props(f'outlined dense clearable type=search aria-label="{label}"')


def chip(icon: str, tone: str, text: str) -> ui.element:
    with box(f"chip {tone}") as element:
        ui.icon(icon)
        ui.label(text)
    return element


def state_chip(state: str) -> None:
    icon, tone = STATES.get(state, UNKNOWN_STATE)
    chip(icon, tone, state_label(state)).props("role=status")


def notice(icon: str, tone: str, title: str, text: str = "") -> None:
    """Draw a coloured box. Any part of `text` between backticks is shown as code."""
    with box(f"notice {tone}"):
        ui.icon(icon)
        with box("notice-text"):
            ui.label(title).classes("strong")
            with box("lines"):
                for index, part in enumerate(re.split("`([^`\n]+)`", text)):
                    is_code = index % 2 == 1
                    ui.label(part).classes("code" if is_code else "")


def empty_state(icon: str, title: str, text: str = "", command: str = "") -> None:
    with box("empty"):
        ui.icon(icon)
        ui.label(title).classes("strong")
        if text:
            hint(text)
        if command:
            ui.label(command).classes("command")


def loading() -> None:
    with box("empty").props("role=progressbar aria-label=Loading"):
        ui.spinner(size="lg")


def share_bars(bars: Iterable[tuple[str, float, str]]) -> None:
    """Draw aligned bars, each from its label, its share of the full length, and its figure."""
    with box("shares"):
        for label, share, figure in bars:
            ui.label(label)
            with box("track"):
                box("fill").style(f"width: {100 * min(max(share, 0), 1):.1f}%")
            ui.label(figure).classes("figure")


def column(
    name: str, label: str, *, sort_by: str = "", align: str = "right", on_phones: bool = True
) -> dict[str, Any]:
    """Describe a table's column.

    Args:
        sort_by: The field of a row to sort by, if that is not the field that is shown.
        on_phones: Whether the column is shown in a narrow window too.
    """
    classes = "" if on_phones else "wide-only"
    return {
        "name": name,
        "label": label,
        "field": sort_by or name,
        "align": align,
        "classes": classes,
        "headerClasses": classes,
        "sortable": True,
        ":format": f"(_, row) => row.{name}",
    }


def table(
    columns: Sequence[Mapping[str, Any]], cells: Mapping[str, str] | None = None, **options: Any
) -> ui.table:
    """Make an empty table. `cells` has Vue templates over `row`, for columns of more than text."""
    described = list(map(dict, columns))
    element = ui.table(rows=[], columns=described, row_key="key", pagination=_PAGE_SIZE, **options)
    element.props["rows-per-page-options"] = [_PAGE_SIZE]
    element.add_slot("header-cell", _HEADER_CELL)
    for name, template in (cells or {}).items():
        cell = f'<q-td :props="props" v-for="row in [props.row]">{template}</q-td>'
        element.add_slot(f"body-cell-{name}", cell)
    return element.props("flat hide-selected-banner hide-no-data binary-state-sort")


def set_rows(element: ui.table, rows: list[dict[str, Any]]) -> None:
    if rows != element.rows:
        element.rows = rows
        element.props["hide-pagination"] = len(rows) <= _PAGE_SIZE


async def confirm(title: str, text: str, action: str) -> bool:
    with context.client.content, ui.dialog() as dialog, card(title):
        ui.label(text)
        with box("actions end"):
            button("Cancel", "close", dialog.close).props("autofocus")
            button(action, "check", lambda: dialog.submit(True)).classes("danger")
    answer = await dialog
    if not dialog.is_deleted:  # Closing the tab deletes the dialog.
        dialog.delete()
    return bool(answer)


class Section(Generic[_Data]):
    """A part of a page that is drawn again only when its data changes, so that focus stays."""

    def __init__(self, draw: Callable[[_Data], None], classes: str = "contents") -> None:
        self._draw = draw
        self._element = box(classes)
        self._shown: object = _NOTHING

    def show(self, data: _Data) -> None:
        if self._shown != data:
            self._shown = data
            self._element.clear()
            with self._element:
                self._draw(data)
