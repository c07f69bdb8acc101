"""The page leaves nothing out, keeps the reader's place, and fits a narrow window."""

import json
import re
import shutil

import pytest
import yaml
from playwright.sync_api import expect

from corral import Client
from corral.results.catalog import RunCatalog
from corral.results.comparison_tables import read_tables
from corral.results.run_source import RunSource
from tests.support.browser import needs_chromium
from tests.support.processes import ROOT
from trainer_service.core.stats.run_stats import MAX_TABLE_ROWS

pytestmark = [needs_chromium, pytest.mark.slow]

MANY = [f"run{number:02}" for number in range(27)]  # more than a table's page
LONG = "Camera" * 30
OVERFLOWING = """() => [...document.querySelectorAll("html, .card, .q-table__middle")]
    .filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.innerText)"""


def add_run(results, name, parameters=None, **figures):
    shutil.copytree(ROOT / "tests/fixtures/format-3", results / name)
    change_figures(results / name, **figures)
    if parameters:
        path = results / name / "configuration.yaml"
        settings = yaml.safe_load(path.read_text()) | {"environment_parameters": parameters}
        path.write_text(yaml.safe_dump(settings))


def change_figures(run, **figures):
    path = run / "run_logs/stats.json"
    stats = json.loads(path.read_text())
    stats["behaviors"]["Ferry"] |= figures
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps(stats))
    draft.replace(path)


@pytest.fixture(scope="module")
def results(site_commands):
    results = site_commands.folder / "results"
    for name in MANY:
        add_run(results, name)
    return results


def test_every_ticked_run_is_compared(page):
    page.get_by_label("Search runs").fill("run")
    boxes = page.get_by_role("checkbox", name="Select run")
    for index in range(14):
        boxes.nth(index).click()
        expect(boxes.nth(index)).to_be_checked()
    page.get_by_role("button", name="Compare").click()
    table = page.get_by_role("region", name="Results")
    expect(table.get_by_role("row", name="Ferry: steps")).to_be_visible()
    assert table.get_by_role("columnheader", name="run").count() == 14
    chart = page.get_by_role("img", name="The chosen curve")
    expect(chart.locator("path[stroke-width='2'][stroke-linejoin=bevel]")).to_have_count(14)


def test_a_compared_run_that_lacks_the_curve_is_named(page, results):
    add_run(results, "plain")
    curves = results / "plain/run_logs/curves.log"
    curves.write_bytes(curves.read_bytes().replace(b"Policy/Entropy", b"Policy/Other"))
    page.goto("/compare?run=run00&run=plain&tag=Policy/Entropy")
    expect(page.get_by_text("for lack of this curve: plain.")).to_be_visible()


def test_the_results_say_what_a_best_score_is(page):
    page.goto("/compare?run=run00")
    table = page.get_by_role("region", name="Results")
    expect(table).to_contain_text("Ferry: best score")
    expect(table).to_contain_text(re.compile("Best score: .*best model.*Mean reward: ", re.DOTALL))


def test_every_measured_choice_is_drawn_and_the_limit_is_named(page, results):
    branches = [{"taken": [1 / size] * size, "masked": [0] * size} for size in (81, MAX_TABLE_ROWS)]
    add_run(results, "board", branches=branches)
    page.goto("/agent?name=board")
    expect(page.get_by_text("Choice 80", exact=True)).to_have_count(2)
    expect(page.get_by_text(f"Only the first {MAX_TABLE_ROWS} choices")).to_have_count(1)


def test_an_update_keeps_the_page_of_a_comparisons_table(page, results):
    for value in (1, 2):
        add_run(results, f"wind{value}", {f"wind{index}": value for index in range(40)})
    page.goto("/compare?run=wind1&run=wind2")
    settings = page.get_by_role("region", name="Settings that differ")
    settings.get_by_role("button", name="Next page").click()
    second_page = "26\N{EN DASH}40 of 40"
    expect(settings).to_contain_text(second_page)
    change_figures(results / "wind1", step=98_765)
    expect(page.get_by_role("region", name="Results")).to_contain_text("98,765")
    assert second_page in settings.inner_text()


def test_an_update_keeps_the_page_and_order_of_a_table_whose_own_rows_change(page, results):
    page.get_by_label("Search runs").fill("run")
    page.get_by_role("columnheader", name="Run", exact=True).click()
    page.get_by_role("button", name="Next page").click()
    expect(page.locator("tbody a")).to_have_text(MANY[25:])
    change_figures(results / MANY[-1], step=1230)
    expect(page.get_by_role("row", name=MANY[-1])).to_contain_text("1.23k")
    assert page.locator("tbody a").all_inner_texts() == MANY[25:]


def test_a_compared_run_may_be_deleted(page, results):
    add_run(results, "doomed")
    page.goto("/compare?run=run00&run=doomed")
    expect(page.get_by_role("columnheader", name="doomed")).to_be_visible()
    shutil.rmtree(results / "doomed")
    expect(page.get_by_text("There is no run called doomed.")).to_be_visible()
    expect(page.get_by_role("columnheader", name="run00")).to_be_visible()


def test_a_run_may_be_deleted_while_the_tables_are_being_read(tmp_path):
    add_run(tmp_path, "doomed")

    class DeletedOnceRead(RunSource):
        def curves(self, **options):
            curves = super().curves(**options)
            shutil.rmtree(tmp_path / "doomed")
            return curves

    source = DeletedOnceRead("doomed", tmp_path / "doomed", Client)
    assert read_tables(["doomed"], [source]) is None
    tables = read_tables(["doomed"], RunCatalog([tmp_path], Client).scan())
    assert tables.remarks == ["There is no run called doomed."]


@pytest.mark.parametrize("width", [900, 375])
def test_a_narrow_window_has_warnings_first_and_no_overflow(page, results, width):
    name = f"{'Narrow' * 15}{width}"
    finding = {"code": "no-reward", "severity": "warning", "message": f"{LONG} is dark."}
    sensor = {"name": LONG, "min": 0.0, "max": 1.0, "mean": 0.5, "std": 0.1}
    add_run(results, name, {LONG: 1}, findings=[finding], sensors=[sensor])
    page.set_viewport_size({"width": width, "height": 600})
    page.goto(f"/run?name={name}")
    expect(page.get_by_role("img", name="The score by step")).to_be_visible()
    warning = page.get_by_text("Warning: no-reward").bounding_box()
    assert warning["y"] < min(600, page.locator(".tiles").bounding_box()["y"])
    assert not page.evaluate(OVERFLOWING)
    for path, text in (("/agent?name=", "Branch 0"), ("/compare?run=run00&run=", "Ferry: steps")):
        page.goto(path + name)
        expect(page.get_by_text(text)).to_be_visible()
        assert not page.evaluate(OVERFLOWING)
