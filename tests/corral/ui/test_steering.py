"""The page acts once, asks before a likely mistake, and uses each run's own credentials."""

import re

import pytest
from playwright.sync_api import expect

from corral import Client
from tests.support.browser import Served, needs_chromium, open_page
from tests.support.network import make_certificates
from tests.support.processes import ENDLESS, make_build, python

pytestmark = [needs_chromium, pytest.mark.many_commands]

SECRET = "a-learners-own-secret-of-some-length"
LONG_CAMERA = """
import runpy, trainer_service.core.specs as specs
make = specs.ObservationSpec
import workers.scenes.unity_client
specs.ObservationSpec = lambda name, *shape, **kind: make("Camera" * 30, *shape, **kind)
runpy.run_module("tests.support.lamp", run_name="__main__")
"""


def train(commands, environment, name, *arguments):
    (commands.folder / "config.yaml").write_text(ENDLESS)
    flags = "--run-id", name, "--num-workers", 0, "--seed", 1
    return commands.start("train", "config.yaml", "--env", environment, *flags, *arguments)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def state(page):
    return expect(page.locator(".title").get_by_role("status"))


def apply(page, name, value):
    page.get_by_label("Setting or environment parameter").fill(name)
    page.get_by_label("Value", exact=True).fill(value)
    button(page, "Apply").click()


def test_set_trims_a_name_and_asks_before_a_likely_mistake(commands, browser):
    run = train(commands, "builtin:ferry", "live")
    served = Served(commands)
    client = run.client("live")
    run.wait_for(lambda: any(each.step > 10 for each in client.stats().behaviors.values()))
    with open_page(browser, served) as page:
        page.goto("/run?name=live")
        button(page, "Set").click()
        apply(page, "learning_rate ", "1e-4")
        expect(page.get_by_role("dialog")).to_be_hidden()
        changed = {"behaviors.Ferry.hyperparameters.learning_rate": 1e-4}
        assert client.stats().parameters == changed

        button(page, "Set").click()
        for name, question in (("lr", "Did you mean 'learning_rate'"), ("max_steps", "would end")):
            apply(page, name, "5")
            expect(page.get_by_text(question)).to_be_visible()
            button(page, "Cancel").click()
            expect(page.get_by_text(question)).to_be_hidden()
        apply(page, "wind", "2")
        button(page, "Send it").click()
        expect(page.get_by_role("dialog")).to_have_count(0)
        assert client.stats().parameters == changed | {"wind": 2}

        button(page, "Set").click()
        apply(page, "behaviors.Ferry.max_steps", "5")
        button(page, "End it").click()
        assert run.finish() == 0


def test_a_double_click_acts_once(commands, browser):
    run = train(commands, "builtin:ferry", "live")
    served = Served(commands)
    with open_page(browser, served) as page:
        page.get_by_role("link", name="live").click()
        state(page).to_contain_text("Training")
        button(page, "Stop").dblclick()
        expect(button(page, "Stop the run").first).to_be_visible()
        assert page.locator(".q-dialog").count() == 1
        button(page, "Cancel").click()

        # The run has paused, and the button has become Resume, before the second click.
        button(page, "Pause").click()
        state(page).to_contain_text("Paused")
        expect(button(page, "Resume")).to_be_visible()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        button(page, "Checkpoint").click()
        expect(page.get_by_text("Saved at step")).to_be_visible()
        assert run.client("live").stats().state == "paused"


@pytest.mark.parametrize("given_by", ["flags", "variable"])
def test_each_run_is_steered_with_its_own_credentials(commands, browser, given_by):
    (commands.folder / "token").write_text(SECRET)
    make_certificates(commands.folder, "127.0.0.1")
    is_by_flags = given_by == "flags"
    tls = ["--tls-cert", "cert.pem", "--tls-key", "key.pem"] * is_by_flags
    guarded = train(commands, "builtin:ferry", "guarded", "--token-file", "token", *tls)
    local = train(commands, "builtin:orchard", "local")
    address = guarded.address("guarded")
    if is_by_flags:
        served = Served(commands, "results", address, "--token-file", "token", "--tls-ca", "ca.pem")
    else:
        served = Served(commands, "results", address, environ={"CORRAL_TOKEN": SECRET})
    authority = commands.folder / "ca.pem" if is_by_flags else None
    with open_page(browser, served) as page, Client(address, token=SECRET, tls_ca=authority) as own:
        page.goto("/agent?name=local")
        frames = page.get_by_role("img", name="The last frames of")
        expect(frames).to_have_attribute("src", re.compile("^data:"))
        for name, client, press, result in (
            ("local", local.client("local"), "Pause", "paused"),
            (address, own, "Pause", "paused"),
            ("guarded", own, "Resume", "training"),
        ):
            page.goto(f"/run?name={name}")
            button(page, press).click()
            state(page).to_contain_text(result.capitalize())
            assert client.stats().state == result


def test_a_long_camera_name_fits_a_phone(commands, browser):
    build = make_build(commands.folder, [*python(LONG_CAMERA), "--sensor", "image"])
    encoder = "default_settings.network_settings.vis_encode_type=fully_connected"
    train(commands, build, "live", "--set", encoder).address("live")
    with open_page(browser, Served(commands), viewport={"width": 375, "height": 700}) as page:
        page.goto("/agent?name=live")
        expect(page.get_by_role("region", name="What the agent sees")).to_contain_text(
            "CameraCamera"
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
