"""What can be checked of `deploy/` and the docs without a container engine or a scheduler."""

import re
import shlex
import signal
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from corral.cli.main import cli
from tests.support.processes import CORRAL, ENDLESS, ROOT, make_build
from trainer_service.storage.metadata import find_checkpoints

DEPLOY = ROOT / "deploy"
KUBERNETES = "1.33"
OBJECTS = {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "rayjob.yaml").read_text())}
JOB = OBJECTS["RayJob"]["spec"]
HEAD = JOB["rayClusterSpec"]["headGroupSpec"]["template"]
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]


def command_lines():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    scripts = [s for page in pages for s in re.findall(r"(?s)```sh\n(.*?)```", page.read_text())]
    scripts += [(DEPLOY / "slurm.sbatch").read_text(), JOB["entrypoint"]]
    scripts += [service["command"] for service in SERVICES.values()]
    for script in scripts:
        yield from re.findall(r"(?m)^(?:srun )?corral ([^&|>\n]*)", script.replace("\\\n", ""))


@pytest.mark.parametrize("line", sorted(set(command_lines())))
def test_every_command_line_parses(line, tmp_path, monkeypatch):
    name, *words = shlex.split(line, comments=True)
    monkeypatch.chdir(tmp_path)
    if name in ("export", "inspect"):  # These want their file to exist.
        Path(words[0]).parent.mkdir(parents=True, exist_ok=True)
        Path(words[0]).touch()
    if name in ("evaluate", "push"):
        for word in takewhile(lambda word: not word.startswith("-"), words):
            Path(word).mkdir(parents=True)
    assert cli.commands[name].make_context(name, words).args == []


def test_the_docs_show_every_command():
    assert {line.split()[0] for line in command_lines()} == set(cli.commands)


@pytest.mark.slow
def test_the_compose_file_fits_its_schema():
    check = "-m", "check_jsonschema", "--builtin-schema", "compose-spec", DEPLOY / "compose.yaml"
    subprocess.run([sys.executable, *check], check=True)


def test_the_kubernetes_objects_and_pods_fit_their_schemas():
    workers = [group["template"] for group in JOB["rayClusterSpec"]["workerGroupSpecs"]]
    pods = [
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}, "template": pod}
        for pod in (HEAD, *workers)
    ]
    for each in (OBJECTS["PersistentVolumeClaim"], OBJECTS["Service"], *pods):
        kubernetes_validate.validate(each, KUBERNETES, strict=True)


def test_the_rayjob_matches_its_service_its_volume_and_the_images_ray():
    service, entrypoint = OBJECTS["Service"]["spec"], JOB["entrypoint"]
    assert service["selector"].items() <= HEAD["metadata"]["labels"].items()
    assert all(re.search(rf"[: ]{port['port']} ", entrypoint) for port in service["ports"])
    (mount,) = HEAD["spec"]["containers"][0]["volumeMounts"]
    assert f"--results-dir {mount['mountPath']}/" in entrypoint
    assert f"ray=={JOB['rayClusterSpec']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


@pytest.mark.long
def test_the_slurm_script_saves_requeues_and_resumes(commands, tmp_path):
    """Slurm's two programs are stood in for, and the learner is kept to loopback."""
    make_build(tmp_path / "bin", CORRAL, "corral")
    make_build(tmp_path / "bin", ["env"], "srun")
    make_build(tmp_path / "bin", ["echo", "scontrol"], "scontrol")
    make_build(tmp_path / "build", [*CORRAL, "play", "ball"])
    (tmp_path / "config.yaml").write_text(ENDLESS)
    script = (DEPLOY / "slurm.sbatch").read_text().replace("0.0.0.0", "127.0.0.1")
    (tmp_path / "job").write_text(script.replace("--num-envs 8", "--num-envs 1"))
    commands.environ |= {
        "PATH": f"{tmp_path}/bin:{commands.environ['PATH']}",
        "SLURM_JOB_ID": "1234",
        "SLURMD_NODENAME": "localhost",
    }

    first = commands.start("job", program=["bash"])
    first.wait_to_say(r"Step: 1000\.")
    first.process.send_signal(signal.SIGUSR1)
    assert (first.finish(), "scontrol requeue 1234" in first.output) == (143, True)
    assert find_checkpoints(tmp_path / "results/job-1234/Ball")

    second = commands.start("job", program=["bash"])
    second.wait_to_say("Resuming Ball")
    commands.succeed("stop", "results/job-1234")
    assert (second.finish(), "scontrol" in second.output) == (0, False)
    assert not commands.leftovers()
