"""The page shows what is intact of a folder that is damaged, unsaved, or of ML-Agents."""

import json
import re
import shlex
import shutil

import pytest
import yaml
from playwright.sync_api import expect

from tests.support.browser import Served, needs_chromium, open_page
from tests.support.events import write_events
from tests.support.processes import ENDLESS, ROOT, posix_only

pytestmark = [needs_chromium, pytest.mark.slow]

LAMP = ROOT / "tests/fixtures/format-2"
BROKEN_SETTINGS = {"unparsable": "behaviors: [", "emptied": "", "invalid": "behaviors: 7"}


def add_behavior(run, name, reward):
    """Add it last, so that it is first only by name."""
    stats = json.loads((run / "run_logs/stats.json").read_text())
    (other,) = stats["behaviors"].values()
    stats["behaviors"][name] = other | {"score": other["score"] | {"mean": reward}}
    (run / "run_logs/stats.json").write_text(json.dumps(stats))


@pytest.fixture(scope="module")
def results(site_commands):
    results = site_commands.folder / "results"
    for name in ("lamp", "cut", *BROKEN_SETTINGS):
        shutil.copytree(LAMP, results / name)
    stats = results / "cut/run_logs/stats.json"
    stats.write_bytes(stats.read_bytes()[:200])
    for name, text in BROKEN_SETTINGS.items():
        (results / name / "configuration.yaml").write_text(text)
    add_behavior(shutil.copytree(ROOT / "tests/fixtures/format-3", results / "two"), "Axe", -77.0)
    shutil.copytree(ROOT / "tests/fixtures/mlagents/Ferry", results / "old/Ferry")
    (results / "old/run_logs").mkdir()
    write_events(results / "old/Ferry", {1000: 0.25, 2000: 0.5, 3000: 0.875})
    return results


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))


def open_run(page, name):
    page.get_by_role("link", name=name, exact=True).click()
    expect(page.get_by_role("img", name="The score by step")).to_be_visible()


def compare(page, *names):
    page.get_by_role("link", name="Runs", exact=True).click()
    for name in names:
        page.get_by_role("checkbox", name=f"Select {name}").click()
    page.get_by_role("button", name="Compare").click()


def test_a_run_whose_statistics_are_cut_short_shows_its_curves_and_gives_its_model(
    page, site_commands
):
    expect(row(page, "cut")).to_contain_text(re.compile("Finished.*stats.json is damaged", re.S))
    open_run(page, "cut")
    expect(page.get_by_text("Delete it, or let a resume write it again")).to_be_visible()
    page.get_by_role("button", name="Model").click()
    with page.expect_download() as started:
        page.get_by_text("Latest model").click()
    assert started.value.path().read_bytes() == (LAMP / "Lamp.onnx").read_bytes()
    assert re.search(
        "is damaged.*Lamp\n +step", site_commands.succeed("stats", "results/cut"), re.S
    )

    (site_commands.folder / "results/cut/run_logs/stats.json").unlink()
    expect(page.get_by_text("is damaged")).to_be_hidden()
    expect(page.get_by_role("img", name="The score by step")).to_be_visible()


@pytest.mark.parametrize("name", BROKEN_SETTINGS)
def test_broken_settings_are_named_and_hide_no_result(page, name):
    expect(row(page, name)).to_contain_text("configuration.yaml is damaged")
    expect(row(page, "lamp")).not_to_contain_text("damaged")
    open_run(page, name)
    expect(page.get_by_text("Mend the file")).to_be_visible()
    compare(page, "lamp", name)
    results = page.get_by_role("region", name="Results")
    expect(results.get_by_role("row", name="state")).to_have_text(re.compile(r"(finished\s*){2}"))


def test_a_run_of_mlagents_shows_its_curves_and_is_compared(page):
    expect(row(page, "old")).to_contain_text(re.compile(r"ML-Agents.*3k steps.*0\.875", re.S))
    expect(row(page, "old").locator("polyline")).to_have_attribute("points", "0,26 50,16 100,0")
    open_run(page, "old")
    expect(page.get_by_role("region", name="Entropy")).to_be_visible()
    compare(page, "lamp", "old")
    expect(page.get_by_role("img", name="The chosen curve")).to_contain_text("old")


def test_each_behavior_is_named_beside_its_reward_and_opens_it(page):
    scores = row(page, "two").locator(".score")
    expect(scores).to_have_text([re.compile(r"Axe\s+-77"), re.compile(r"Ferry\s+-?\d")])
    reward = scores.last.inner_text().split()[-1]
    scores.get_by_role("link", name="Ferry").click()
    expect(page.locator(".tile .big").first).to_have_text(reward)
    page.go_back()
    page.get_by_role("link", name="two").click()
    expect(page.locator(".tile .big").first).to_have_text("-77")


@posix_only("a POSIX shell's quoting")
@pytest.mark.many_commands
def test_a_run_killed_before_any_save_keeps_its_curve_and_resumes_as_shown(commands, browser):
    (commands.folder / "config.yaml").write_text(ENDLESS)
    flags = "--env", "builtin:ferry", "--run-id", "my run", "--num-workers", 0
    run = commands.start("train", "config.yaml", *flags, "--seed", 1)
    folder = commands.folder / "results/my run"
    table = folder / "stats.csv"
    run.wait_for(lambda: table.exists() and table.read_text().count("Cumulative Reward") > 2)
    run.process.kill()
    run.finish()
    (folder / "run_logs/stats.json").unlink(missing_ok=True)  # A finding would have written it.
    with open_page(browser, Served(commands)) as page:
        expect(row(page, "my run")).to_contain_text(re.compile(r"Killed.*k of 1B steps", re.S))
        open_run(page, "my run")
        program, *words = shlex.split(page.get_by_text("corral train --resume").inner_text())
        assert program == "corral"
        resumed = commands.start(*words)
        expect(page.locator(".title").get_by_role("status")).to_contain_text("Training")
        resumed.client("my run").stop()
        assert resumed.finish() == 0


@pytest.mark.many_commands
def test_a_resumed_run_shows_each_of_its_seeds(commands, browser):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-3", commands.folder / "results/resumed")
    shutil.copytree(folder, commands.folder / "results/first")
    first_seed = yaml.safe_load((folder / "configuration.yaml").read_text())["env_settings"]["seed"]
    step = json.loads((folder / "result.json").read_text())["behaviors"]["Ferry"]["step"]
    flags = "--env", "builtin:ferry", "--num-workers", 0, "--seed", 4321
    longer = f"behaviors.Ferry.max_steps={step + 100}"
    commands.succeed("train", "--resume", "--run-id", "resumed", *flags, "--set", longer)
    with open_page(browser, Served(commands)) as page:
        compare(page, "first", "resumed")
        seeds = page.get_by_role("row", name="env_settings.seed")
        expect(seeds).to_contain_text(f"{first_seed}, then 4321")
