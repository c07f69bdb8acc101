"""One browser and one `corral ui` for each module. A module's `results` fixture gives the runs."""

import pytest

from tests.support.browser import Served, chromium, open_page
from tests.support.processes import Commands


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def site_commands(tmp_path_factory):
    """Runs commands in the folder that the module's page is served from."""
    commands = Commands(tmp_path_factory.mktemp("site"))
    yield commands
    commands.kill_leftovers()


@pytest.fixture(scope="module")
def site(site_commands, results):
    return Served(site_commands)


@pytest.fixture
def page(browser, site):
    with open_page(browser, site) as page:
        yield page
        assert not page.locator("img[src=x]").count(), "a user's text was taken for markup"
