"""Every Python example in the manual, run as a user would run it."""

import re
import shutil
import sys

import pytest

from tests.support.in_process import train
from tests.support.processes import ROOT, make_build
from tests.support.slider import slider_settings

EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    for number, code in enumerate(
        re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8")), 1
    )
}
PLUGIN_SETTINGS = {
    "plugins-1": "default_settings.reward_signals={extrinsic: {}, example:Effort: {}}",
    "plugins-2": "default_settings.trainer_type=example:Reinforce",
}

pytestmark = pytest.mark.many_commands


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        train(slider_settings(patch, folder, options={"run_id": "first"}))
    (folder / "config.yaml").write_text(
        "default_settings: {auto: true, max_steps: 3000, summary_freq: 1000}"
    )
    return folder


def test_the_examples_are_found():
    assert {"python-1", "python-6", *PLUGIN_SETTINGS} <= EXAMPLES.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, project, commands, tmp_path):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    for build, agents in (("Game", 16), ("Solo", 1)):
        player = [sys.executable, "-m", "tests.support.slider_scene", "--agents", agents]
        make_build(tmp_path / "Builds", player, build)
    (tmp_path / "example.py").write_text(EXAMPLES[name], "utf-8")
    if name in PLUGIN_SETTINGS:
        plugin = "--set", PLUGIN_SETTINGS[name]
        output = commands.succeed(
            "train", "config.yaml", "--env", "Builds/Game", "--num-workers", 0, *plugin
        )
        assert "Step: 3000" in output
    else:
        output = commands.succeed("example.py", program=[sys.executable])
    assert "Traceback" not in output
    assert not commands.leftovers()
