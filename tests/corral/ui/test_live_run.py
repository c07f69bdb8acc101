"""Every control of the page, in a real browser, and its effect on a real run."""

import base64
import io
import json
import re
import shlex

import onnx
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import Served, needs_chromium, open_page
from tests.support.processes import ENDLESS, TEST_PLAYER, free_port, make_build

pytestmark = [needs_chromium, pytest.mark.many_commands]


def train(commands, environment, *arguments):
    (commands.folder / "config.yaml").write_text(
        ENDLESS + "environment_parameters: {distance: 0.3}"
    )
    flags = "--run-id", "live", "--num-workers", 0, "--seed", 1
    return commands.start("train", "config.yaml", "--env", environment, *flags, *arguments)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def state(page):
    return expect(page.locator(".title").get_by_role("status"))


def download(page, item):
    press(page, "Model")
    with page.expect_download() as started:
        page.get_by_text(item).click()
    expect(page.get_by_text(item)).to_be_hidden()
    return started.value.suggested_filename, started.value.path().read_bytes()


def test_a_run_is_steered_and_followed_to_its_end_and_beyond(commands, browser):
    served = Served(commands)
    folder = commands.folder / "results/live"
    with open_page(browser, served) as page:
        expect(page.get_by_text("No runs yet")).to_be_visible()
        run = train(commands, "builtin:ferry")
        expect(page.get_by_role("row", name="live")).to_contain_text("Training")
        assert "corral ui" in run.output
        page.get_by_role("link", name="live").click()
        client = run.client("live")
        expect(page.get_by_role("img", name="The score by step")).to_be_visible()
        expect(page.get_by_role("region", name="Where the time goes")).to_contain_text("Limited by")
        expect(page.get_by_role("region", name="Entropy")).to_contain_text("How random")

        press(page, "Pause")
        state(page).to_contain_text("Paused")
        assert client.stats().state == "paused"
        press(page, "Checkpoint")
        saved = page.get_by_text(re.compile(r"Saved at step \d")).inner_text()
        assert (folder / f"Ferry/Ferry-{re.sub(r'[^0-9]', '', saved)}.onnx").exists()
        page.get_by_role("button", name="Resume").focus()
        page.keyboard.press("Enter")
        state(page).to_contain_text("Training")
        assert client.stats().state == "training"

        press(page, "Set")
        for text, answer in (("fast", "must be a number"), ("-1", "learning_rate")):
            page.get_by_label("Value", exact=True).fill(text)
            press(page, "Apply")
            expect(page.get_by_role("alert").filter(has_text=answer).first).to_be_visible()
        assert not client.stats().parameters
        page.get_by_label("Setting or environment parameter").fill("learning_rat")
        press(page, "Apply")
        expect(page.get_by_text("Did you mean 'learning_rate'?")).to_be_visible()
        press(page, "Cancel")
        press(page, "learning_rate")
        page.get_by_label("Value", exact=True).fill("1e-4")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_be_hidden()
        assert list(client.stats().parameters.values()) == [1e-4]
        press(page, "Set")
        press(page, "Undo a change")
        expect(page.get_by_role("dialog")).to_be_hidden()
        press(page, "Set")
        press(page, "distance")
        page.get_by_label("Value", exact=True).fill("0.4")
        press(page, "Apply")
        expect(page.get_by_role("region", name="Parameters")).to_contain_text("0.4 (set by hand)")
        assert client.stats().parameters == {"distance": 0.4}

        run.wait_for(lambda: client.stats().behaviors["Ferry"].episodes > 200)
        run.wait_for(lambda: client.checkpoint() and (folder / "Ferry-best.onnx").exists())
        for item, expected in (("Latest model", "Ferry.onnx"), ("Best model", "Ferry-best.onnx")):
            name, content = download(page, item)
            assert name == expected
            onnx.checker.check_model(onnx.load_from_string(content))

        press(page, "Stop")
        press(page, "Cancel")
        expect(page.get_by_role("dialog")).to_be_hidden()
        assert client.stats().state == "training"
        press(page, "Stop")
        press(page, "Stop the run")
        assert run.finish() == 0
        state(page).to_contain_text("Stopped")
        expect(page.get_by_role("button", name="Pause")).to_be_hidden()
        assert download(page, "Best model")[1] == (folder / "Ferry-best.onnx").read_bytes()
        assert download(page, "Latest model")[1] == (folder / "Ferry.onnx").read_bytes()

        run = train(commands, "builtin:ferry", "--resume")
        state(page).to_contain_text("Training")
        expect(page.get_by_role("img", name="The score by step")).to_contain_text("resumed")
        run.process.kill()
        state(page).to_contain_text("Killed")
        expect(page.get_by_text("The run has died without saving")).to_be_visible()


def test_workers_are_added_read_and_removed(commands, browser):
    build = make_build(commands.folder, TEST_PLAYER)
    run = train(commands, build, "--env-args", "--slow", 0, "--crash-at", 40)
    served = Served(commands)
    client = run.client("live")
    with open_page(browser, served) as page:
        page.goto("/workers?name=live")
        own = page.get_by_role("row", name="worker-0")
        expect(own).to_contain_text("Last error")
        press(page, "Copy")
        expect(page.get_by_text("Copied.")).to_be_visible()
        command = page.evaluate("navigator.clipboard.readText()")
        assert command.endswith("--env YOUR_BUILD --env-args --slow 0 --crash-at 40")
        words = [build if word == "YOUR_BUILD" else word for word in shlex.split(command)[1:]]
        worker = commands.start(*words[: words.index("--env-args")], "--env-args", "--slow", 0)
        run.wait_for(lambda: len(client.workers()) == 2)
        _, added = client.workers()
        page.get_by_label("Search workers").fill(added.name)
        expect(own).to_be_hidden()
        page.get_by_label("Search workers").fill("")

        line = "<img src=x onerror=document.write(1)> \N{SNOWMAN} {{ 1 + 1 }}"
        log = commands.folder / "results/live/run_logs/Player-0-console.log"
        with log.open("a", encoding="utf-8") as file:
            print(line, file=file)
        press(page, "Players and logs of worker-0")
        expect(page.get_by_role("log")).to_contain_text(line)
        assert line in commands.succeed("workers", "results/live", "--log", "worker-0", 0)
        press(page, "Close")

        press(page, f"Remove {added.name}")
        press(page, "Remove")
        worker.finish()
        expect(page.get_by_role("row", name=added.name)).to_be_hidden()
        assert [each.name for each in client.workers()] == ["worker-0"]

        client.stop()
        press(page, "Read the players' logs")
        expect(page.get_by_role("log")).to_contain_text(line)


def test_a_learner_is_followed_by_its_address_with_a_token_that_stays_hidden(commands, browser):
    secret = "a-learners-own-secret-of-some-length"
    (commands.folder / "token").write_text(secret)
    address = f"127.0.0.1:{free_port()}"  # Any other run could take the default between these two.
    flags = "--token-file", "token", "--listen", address
    run = train(commands, "builtin:orchard", *flags)
    assert run.address("live") == address
    served = Served(commands, address, "--token-file", "token")
    with open_page(browser, served) as page:
        sent = []
        page.on("websocket", lambda socket: socket.on("framereceived", lambda f: sent.append(f)))
        page.get_by_role("link", name=address).click()
        expect(page.get_by_role("img", name="The score by step")).to_be_visible()
        page.get_by_role("link", name="Agent").click()
        frames = page.get_by_role("img", name="The last frames of")
        expect(frames).to_have_attribute("src", re.compile("^data:"))
        first = frames.get_attribute("src")
        assert Image.open(io.BytesIO(base64.b64decode(first.partition(",")[2]))).getbbox()
        expect(frames).not_to_have_attribute("src", first)
        expect(page.get_by_role("region", name="Discrete actions")).to_contain_text("Choice 1")
        expect(page.get_by_role("region", name="Sensors")).to_contain_text("Highest")
        page.get_by_role("link", name="Workers").click()
        expect(page.get_by_text("Replace YOUR_TOKEN_FILE with")).to_be_visible()
        expect(page.get_by_role("region", name="Add a machine")).to_contain_text(
            f"{address} --token-file YOUR_TOKEN_FILE"
        )
        assert sent
        assert secret not in page.content() + json.dumps(sent, default=str) + served.started.output

        run.process.kill()
        run.finish()
        state(page).to_contain_text("Disconnected")
        train(commands, "builtin:orchard", *flags, "--force").wait_to_say("Connected to")
        state(page).to_contain_text("Training")
