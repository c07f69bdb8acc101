"""What the page and the commands say of a live run whose players, workers or learner fail."""

import re

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import Served, needs_chromium, open_page
from tests.support.processes import ENDLESS, TEST_PLAYER, make_build

pytestmark = [needs_chromium, pytest.mark.many_commands]

EXCEPTION = "NullReferenceException in Agent.OnActionReceived"


def train(commands, *arguments):
    (commands.folder / "config.yaml").write_text(ENDLESS)
    return commands.start("train", "config.yaml", "--run-id=live", "--num-workers", 0, *arguments)


def go(page, view):
    page.get_by_role("link", name="live", exact=True).click()
    page.get_by_role("link", name=view).click()


def state(page):
    return expect(page.locator(".title").get_by_role("status"))


def test_the_log_that_opens_is_the_end_of_the_player_that_crashed(commands, browser):
    build = make_build(commands.folder, TEST_PLAYER)
    faults = "--slow", 0, 1, "--crash-at", 40, "--faulty", 1
    run = train(commands, "--env", build, "--num-envs", 2, "--env-args", *faults)
    served = Served(commands)
    client = run.client("live")
    run.wait_to_say("Restarting a player")
    run.wait_for(lambda: all(each.connected for each in client.workers()[0].players))
    run.wait_for(lambda: client.workers()[0].players[1].restarts)
    ending = re.compile(rf"Player 1 exited with code.*{EXCEPTION}\s*$", re.DOTALL)
    log_command = "workers", "results/live", "--log", "worker-0", 1
    with open_page(browser, served) as page:
        go(page, "Workers")
        expect(page.get_by_role("row", name="worker-0")).to_contain_text(re.compile(r"2 of 2"))
        page.get_by_role("button", name="Players and logs of worker-0").click()
        expect(page.get_by_role("log")).to_contain_text(ending)
        assert ending.search(commands.succeed(*log_command))
        page.get_by_role("button", name="Close").click()

        client.stop()
        assert run.finish() == 0
        page.get_by_role("button", name="Read the players' logs").click()
        expect(page.get_by_role("log")).to_contain_text(ending)
        assert ending.search(commands.succeed(*log_command))


def test_workers_that_fail_or_vanish_stay_listed_with_the_reason(commands, browser):
    build = make_build(commands.folder, TEST_PLAYER)
    run = train(commands, "--env", build, "--env-args", "--slow", 0)
    served = Served(commands)
    client = run.client("live")
    run.wait_for(lambda: client.stats().behaviors)
    join = "worker", "--learner", run.address("live")
    crashes = "--max-lifetime-restarts", 1, "--env-args", "--crash-at", 5, "--every-life"
    failing = commands.start(*join, "--env", build, *crashes)
    killed = commands.start(*join, "--env", build, "--env-args", "--slow", 0)
    with open_page(browser, served) as page:
        run.wait_to_say(f"-{killed.process.pid} on .* joined")
        killed.process.kill()
        assert failing.finish() == 1
        expect(page.get_by_role("row", name="live")).to_contain_text("worker(s) in trouble")
        go(page, "Workers")
        row = page.get_by_role("row", name="Player 0 is out of restarts")
        expect(row).to_contain_text("--max-lifetime-restarts allows 1")
        expect(page.get_by_role("row", name="Its connection broke")).to_be_visible()
        assert "is out of restarts" in commands.succeed("workers", "results/live")
        assert EXCEPTION not in str(client.stats()), "statistics need no token"

        row.get_by_role("button", name="Players and logs").click()
        expect(page.get_by_role("log")).to_contain_text(EXCEPTION)
        page.get_by_role("button", name="Close").click()
        row.get_by_role("button", name="Remove").click()
        expect(row).to_be_hidden()
    client.checkpoint()
    assert "broke" not in (commands.folder / "results/live/run_logs/stats.json").read_text()


def test_a_frozen_player_is_named_long_before_its_timeout(commands, browser):
    build = make_build(commands.folder, TEST_PLAYER)
    gate = commands.folder / "gate"
    freezes = "--slow", 0, "--gated", 0, "--gate", gate
    train(commands, "--env", build, "--timeout-wait", 3600, "--env-args", *freezes)
    with open_page(browser, Served(commands)) as page:
        go(page, "Workers")
        row = page.get_by_role("row", name="worker-0")
        expect(row).to_contain_text(re.compile(r"Player 0 has sent nothing for \d+ s"))
        expect(page.get_by_text("1 worker(s) in trouble")).to_be_visible()
        state(page).to_contain_text("Waiting")
        gate.touch()
        state(page).to_contain_text("Training")
        expect(page.get_by_text("in trouble")).to_be_hidden()


def test_a_frozen_learner_is_still_called_live(commands, browser):
    run = train(commands, "--env", "builtin:ferry")
    with open_page(browser, Served(commands)) as page:
        go(page, "Workers")
        state(page).to_contain_text("Training")
        psutil.Process(run.process.pid).suspend()
        expect(page.get_by_text("It may be frozen")).to_be_visible()
        expect(page.get_by_text("while the run is live")).to_be_hidden()
        state(page).to_contain_text("Live, no contact")
        psutil.Process(run.process.pid).resume()
        state(page).to_contain_text("Training")


def test_a_learner_whose_token_is_missing_is_still_called_live(commands, browser):
    (commands.folder / "token").write_text("a-learners-own-secret-of-some-length")
    train(commands, "--env", "builtin:ferry", "--token-file", "token").address("live")
    with open_page(browser, Served(commands)) as page:
        go(page, "Workers")
        expect(page.get_by_text("--token-file").first).to_be_visible()
        expect(page.get_by_text("while the run is live")).to_be_hidden()
        state(page).to_contain_text("Live, no contact")
