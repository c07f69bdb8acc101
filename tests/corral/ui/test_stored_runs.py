"""The page's views of runs that have ended, in a real browser."""

import csv
import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.support.browser import needs_chromium, open_page
from tests.support.processes import IS_WINDOWS, ROOT

pytestmark = [needs_chromium, pytest.mark.slow]

MARKUP = "<img src=x onerror=alert(1)>{{ 7 * 6 }}"
ZOOM_BAR = """chart => {
    chart.scrollIntoView();
    const boxes = [...chart.querySelectorAll("path")].map(path => path.getBoundingClientRect());
    const bar = boxes.findLast(box => box.width > 300 && Math.abs(box.height - 18) < 2);
    return [bar.x, bar.width, bar.y + 9];
}"""
ODD_NAME = "{{ 7 + 6 }} & #1 \N{SNOWMAN} 100%"
if not IS_WINDOWS:  # Windows allows no angle brackets in a folder's name.
    ODD_NAME += "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def results(site_commands):
    def start_training(scene, name, assignment):
        flags = f"--env builtin:{scene} --run-id {name} --num-workers 0 --seed 1 --no-auto"
        return site_commands.start("train", *flags.split(), "--set", assignment)

    results = site_commands.folder / "results"
    runs = [
        start_training("ferry", "ferry", "behaviors.Ferry.max_steps=30000"),
        start_training("fencing", "duel", "behaviors.Fencer.max_steps=12000"),
    ]
    assert [run.finish() for run in runs] == [0, 0], [run.output for run in runs]
    for name in (ODD_NAME, "damaged", "failed"):
        shutil.copytree(results / "ferry", results / name)
    shutil.copytree(ROOT / "tests/fixtures/mlagents", results / "old")
    (results / "damaged/run_logs/stats.json").write_text('{"state": ')
    shutil.rmtree(results / "damaged/Ferry")
    (results / "failed/result.json").write_text('{"stopped_by": "error", "error": "Disk full."}')
    odd = results / ODD_NAME
    with (odd / "run_logs/curves.log").open("a", newline="") as file:
        csv.writer(file).writerows(("Ferry", step, 9, MARKUP, step) for step in (1, 2))
    stats = json.loads((odd / "run_logs/stats.json").read_text())
    finding = {"code": "no-reward", "severity": "warning", "message": MARKUP}
    stats["behaviors"]["Ferry"] |= {"findings": [finding], "mean_reward": -5.0}
    (odd / "run_logs/stats.json").write_text(json.dumps(stats))
    settings = (odd / "configuration.yaml").read_text()
    (odd / "configuration.yaml").write_text(settings.replace("seed: 1", "seed: 9"))
    return results


def test_runs_are_listed_searched_and_sorted(page):
    def row(name):
        return page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))

    expect(row("ferry")).to_contain_text(re.compile("Finished.*of 30k steps", re.DOTALL))
    expect(row("ferry").locator("polyline")).to_have_attribute("points", re.compile(r"^0,"))
    expect(row("duel")).to_contain_text("ELO")
    expect(row("damaged")).to_contain_text("is damaged")
    expect(row("old")).to_contain_text("ML-Agents")
    expect(row(ODD_NAME)).to_contain_text("no-reward")
    assert "token" not in page.url

    names = page.locator("tbody a")
    page.get_by_label("Search runs").fill("FINISHED")
    expect(names).to_have_count(3)
    page.get_by_role("columnheader", name="Reward").press("Enter")
    expect(names).to_have_text([ODD_NAME, "ferry", "duel"])
    page.get_by_label("Search runs").fill("nothing like it")
    expect(page.get_by_text("No run matches")).to_be_visible()


def test_a_run_shows_its_lessons_findings_and_curves_as_text(page):
    page.get_by_role("link", name=ODD_NAME).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(ODD_NAME)
    expect(page.get_by_role("region", name="Findings")).to_contain_text(MARKUP)
    expect(page.get_by_role("img", name="The score by step")).to_contain_text("distance: lesson 1")
    page.get_by_role("img", name=MARKUP).hover()
    expect(page.locator(".chart-tip").filter(has_text=MARKUP)).to_be_visible()


def test_self_play_shows_teams_and_ratings(page):
    page.goto("/agent?name=duel")
    expect(page.get_by_role("region", name="Self-play")).to_contain_text(
        re.compile(r"Team 0.*Team 1.*Step 0\s*ELO 1,\d", re.DOTALL)
    )
    table = page.get_by_role("region", name="Who beats whom")
    expect(table.get_by_role("columnheader", name="step 0")).to_be_visible()
    expect(table.locator("td.good").last).to_have_text(re.compile(r"\d+%"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("failed", "Disk full."),
        ("damaged", "stats.json is damaged"),
        ("old", "ML-Agents has trained this run"),
        ("../results/ferry", "There is no such run"),
    ],
)
def test_a_run_that_cannot_be_shown_says_why(page, name, text):
    page.goto(f"/run?name={name}")
    expect(page.get_by_text(text)).to_be_visible()


def test_a_comparison_is_restored_from_its_url(page):
    for name in ("ferry", ODD_NAME):
        page.get_by_role("checkbox", name=f"Select {name}").click()
    page.get_by_role("button", name="Compare").click()
    settings = page.get_by_role("region", name="Settings that differ")
    expect(settings.get_by_role("row", name="env_settings.seed")).to_have_text(re.compile(r"1\s*9"))
    chart = page.get_by_role("img", name="The chosen curve")
    expect(chart).to_contain_text(ODD_NAME)

    page.get_by_label("Curve", exact=True).fill("Entropy")
    page.get_by_role("option", name="Policy/Entropy").click()
    page.get_by_role("button", name="Time").click()
    page.get_by_role("slider").click()
    left, width, y = chart.evaluate(ZOOM_BAR)
    page.mouse.move(left, y)
    page.mouse.down()
    page.mouse.move(left + width / 2, y, steps=4)
    page.mouse.up()
    expect(page).to_have_url(re.compile(r"Entropy&axis=time&smoothing=50&zoom=[45]\d"))

    bookmark = page.url
    page.goto(bookmark)
    expect(page.get_by_role("heading", name="Entropy")).to_be_visible()
    expect(page.get_by_role("slider")).to_have_attribute("aria-valuenow", "50")
    expect(chart).to_contain_text(re.compile(r"\d s"))
    assert page.url == bookmark


@pytest.mark.parametrize(
    ("path", "last_text"),
    [
        ("/", "ELO"),
        ("/run?name=ferry", "Learning Rate"),
        ("/agent?name=ferry", "Branch 0"),
        ("/compare?run=ferry&run=failed", "Settings that differ"),
    ],
)
def test_a_view_fits_a_phone(page, path, last_text):
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(path)
    expect(page.get_by_text(last_text).first).to_be_visible()
    overflowing = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    assert not page.locator("html, .q-table__middle").evaluate_all(overflowing)


def test_the_theme_follows_the_system_until_it_is_chosen(browser, site):
    with open_page(browser, site, color_scheme="dark") as page:
        expect(page.locator("body.body--dark")).to_be_attached()
        page.get_by_role("button", name="Switch between light and dark").click()
        page.goto("/compare")
        expect(page.get_by_text("Choose some runs")).to_be_visible()
        expect(page.locator("body.body--light")).to_be_attached()
