"""`--stay-open --export-to`: a mistaken Play never costs the skill."""

import re
import shutil
import subprocess
import sys

import onnx
import pytest

from tests.support.processes import ROOT, free_port
from trainer_service.policy.export.model_info import ModelInfo

pytestmark = pytest.mark.many_commands


class Editor:
    """One project, in which the command is started and Play is pressed."""

    def __init__(self, commands):
        self.commands = commands
        self.port = free_port()
        self.results = commands.folder / "results"
        self.model = commands.folder / "Assets/Slider.onnx"
        (commands.folder / "c.yaml").write_text(
            "default_settings:\n"
            "  hyperparameters: {batch_size: 256, buffer_size: 1024, learning_rate: 0.003}\n"
            "  network_settings: {hidden_units: 32}\n"
            "  max_steps: 2000000\n"
            "  summary_freq: 1000\n"
            "engine_settings: {target_frame_rate: 300}"
        )

    def start(self):
        script = (
            "import corral.__main__ as m, workers.envs.unity.environment as e; "
            f"e.EDITOR_PORT = {self.port}; m.main()"
        )
        flags = "--stay-open", "--export-to", "Assets", "--run-id", "tag", "--seed", 1
        program = [sys.executable, "-c", script]
        self.started = self.commands.start("train", "c.yaml", *flags, program=program)
        self.started.wait_to_say("Press Play")

    def stop(self):
        self.started.press_ctrl_c()
        assert self.started.finish() == 0, self.started.output

    def press_play(self, *flags):
        arguments = ["--mlagents-port", self.port, "--frame-rate", 300, *flags]
        program = [sys.executable, "-m", "tests.support.slider_scene"]
        return self.commands.start(*arguments, program=program, environ={"PYTHONPATH": str(ROOT)})

    def play(self, summaries, *flags):
        """Play for so many summaries, and return each one's reward and all that was printed."""
        before = len(self.started.output)

        def said(pattern):
            return re.findall(pattern, self.started.output[before:])

        player = self.press_play(*flags)
        self.started.wait_for(lambda: len(said("Mean Reward")) >= summaries)
        player.press_ctrl_c()
        try:
            player.process.wait(20)
        except subprocess.TimeoutExpired:  # Python drops a KeyboardInterrupt in a finalizer.
            player.press_ctrl_c()
            player.finish()
        self.started.wait_for(lambda: said(r"(?s)has left.*Exported \S+Assets"))
        return list(map(float, said(r"Mean Reward: (\S+)\. "))), self.started.output[before:]

    @property
    def exported(self):
        return ModelInfo.read_from(onnx.load(self.model))


@pytest.fixture
def editor(commands):
    return Editor(commands)


@pytest.mark.parametrize(
    ("mistake", "finding"),
    [
        (("--blind",), ""),
        (("--offset", 500), "is about"),
        (("--scale", 0), "have stopped changing"),
    ],
    ids=["missing sensor", "world coordinates", "dead sensor"],
)
def test_the_policy_returns_with_the_scene(editor, mistake, finding):
    editor.start()
    rewards, _ = editor.play(30)
    assert rewards[-1] > 0.7
    good = editor.model.read_bytes()
    step = editor.exported.step

    _, output = editor.play(3, *mistake)
    assert bool(re.search(rf"\[changed-observations\] .*{finding}", output)) == bool(finding)
    if editor.exported.score < 0.5:
        assert "is replaced by a worse model" in output
    assert good in [path.read_bytes() for path in editor.results.glob("*/earlier-results/*/*")]

    rewards, output = editor.play(1)
    assert "changed-observations" not in output, output
    assert rewards[0] > 0.7, output
    assert editor.exported.run == "tag"
    assert editor.exported.step > step
    resumed_at = int(re.search(r"Resuming Slider from step (\d+)", output)[1])
    assert step <= resumed_at < step + 1100, "nothing of the mistaken Play"
    editor.stop()

    editor.start()
    editor.started.wait_to_say(r"Results: \S*tag\. ")
    editor.stop()


def test_a_new_scene_starts_from_the_run_that_knows_most_of_it(editor):
    editor.start()
    editor.play(5)
    editor.play(1, "--offset", 500)
    editor.play(1, "--blind")
    _, output = editor.play(1, "--size", 3)
    assert "tag-4 goes on from tag." in output
    editor.stop()


def test_a_killed_editor_ends_its_play_with_an_export(editor):
    editor.start()
    player = editor.press_play()
    editor.started.wait_to_say("Mean Reward")
    assert not editor.model.exists()
    player.process.kill()
    editor.started.wait_to_say(r"(?s)has probably crashed.*Exported \S+Assets")
    step = editor.exported.step

    editor.play(1)
    assert editor.exported.run == "tag"
    assert editor.exported.step > step
    editor.stop()
    assert editor.started.output.count("has probably crashed") == 1, "a Stop is no crash"


def test_the_series_goes_on_after_its_older_runs_are_deleted(editor):
    editor.start()
    for size in (2, 3, 4):
        editor.play(1, "--size", size)
    editor.stop()
    step = editor.exported.step
    for name in ("tag", "tag-2"):
        shutil.rmtree(editor.results / name)

    editor.start()
    editor.play(1, "--size", 4)
    assert editor.exported.run == "tag-3"
    assert editor.exported.step > step
    editor.play(1, "--size", 5)
    editor.stop()
    assert sorted(path.name for path in editor.results.iterdir()) == ["tag-3", "tag-4"]
