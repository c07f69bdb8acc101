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
from tests.support.processes import (
    CORRAL,
    ENDLESS,
    ROOT,
    make_build,
    posix_only,
    wait_until,
    write_script,
)
from trainer_service.runs.metadata import find_checkpoints

DEPLOY = ROOT / "deploy"
KUBERNETES = "1.33"
OBJECTS = {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "rayjob.yaml").read_text())}
JOB = OBJECTS["RayJob"]["spec"]
HEAD = JOB["rayClusterSpec"]["headGroupSpec"]["template"]
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]


def command_lines():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    scripts = [
        s for page in pages for s in re.findall(r"(?s)```sh\n(.*?)```", page.read_text("utf-8"))
    ]
    scripts += [(DEPLOY / "slurm.sbatch").read_text(), JOB["entrypoint"]]
    scripts += [service["command"] for service in SERVICES.values()]
    for script in scripts:
        yield from re.findall(r"(?m)^(?:srun .*?)?corral ([^&|>\n]*)", script.replace("\\\n", ""))


@pytest.mark.parametrize("line", sorted(set(command_lines())))
def test_every_command_line_parses(line, tmp_path, monkeypatch):
    name, *words = shlex.split(line, comments=True)
    monkeypatch.chdir(tmp_path)
    if name in ("export", "inspect"):  # These want their file to exist.
        Path(words[0]).parent.mkdir(parents=True, exist_ok=True)
        Path(words[0]).touch()
    if name in ("evaluate", "push", "compare", "distill", "exploit"):
        for word in takewhile(lambda word: not word.startswith("-"), words):
            Path(word).mkdir(parents=True)
    assert cli.commands[name].make_context(name, words).args == []


def test_the_docs_show_every_command():
    assert {line.split()[0] for line in command_lines()} == set(cli.commands)


def test_the_images_build_can_see_every_file_that_it_copies():
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    copied = {path for line in lines if line.startswith("COPY ") for path in line.split()[1:-1]}
    visible = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"}
    assert copied == visible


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
    service = OBJECTS["Service"]["spec"]
    entrypoint = JOB["entrypoint"]
    assert service["selector"].items() <= HEAD["metadata"]["labels"].items()
    assert all(re.search(rf"[: ]{port['port']} ", entrypoint) for port in service["ports"])
    (mount,) = HEAD["spec"]["containers"][0]["volumeMounts"]
    assert f"--results-dir {mount['mountPath']}/" in entrypoint
    assert f"ray=={JOB['rayClusterSpec']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_every_learner_with_a_reserved_gpu_asks_for_it_and_compose_names_its_platform():
    assert "--torch-device cuda" in JOB["entrypoint"]
    assert "--torch-device cuda" in (DEPLOY / "slurm.sbatch").read_text()
    assert {service["platform"] for service in SERVICES.values()} == {"linux/amd64"}


@posix_only("SIGTERM")
def test_the_heads_pre_stop_hook_makes_the_learner_save_and_fail(commands, tmp_path):
    program, folder = HEAD["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert "--results-dir {} --run-id {} ".format(*folder.rsplit("/", 1)) in JOB["entrypoint"]
    assert f"deploy/{program}" in (DEPLOY / "Dockerfile").read_text()
    (tmp_path / "c.yaml").write_text(ENDLESS)
    started = commands.start("train", "c.yaml", "--env", "builtin:ball", "--num-workers", 0)
    started.wait_to_say(r"Step: 1000\.")
    hook = commands.start("results/ppo", program=[sys.executable, DEPLOY / program])
    assert (started.finish(), hook.finish()) == (143, 0)
    assert find_checkpoints(tmp_path / "results/ppo/Ball")


@pytest.mark.long
@posix_only("Slurm")
@pytest.mark.parametrize("has_build", [True, False])
def test_the_slurm_script_requeues_only_a_job_that_trains(commands, tmp_path, has_build):
    """Slurm's programs are stood in for. `make test-slurm` uses the real ones."""
    stand_ins = {
        "corral": CORRAL,
        "srun": ["sh", "-c", 'echo $$ >srun.pid; shift 3; exec "$@"', "sh"],
        "scontrol": ["echo", "NodeAddr=127.0.0.1", "scontrol"],
        "scancel": ["sh", "-c", "kill -TERM $(cat srun.pid)"],
    }
    for name, command in stand_ins.items():
        write_script(tmp_path / "bin" / name, command)
    if has_build:
        make_build(tmp_path / "build", [*CORRAL, "play", "ball"])
    (tmp_path / "config.yaml").write_text(ENDLESS)
    script = (DEPLOY / "slurm.sbatch").read_text().replace("0.0.0.0", "127.0.0.1")
    (tmp_path / "job").write_text(script.replace("envs 8", "envs 1").replace("cuda", "cpu"))
    commands.environ |= {
        "PATH": f"{tmp_path}/bin:{commands.environ['PATH']}",
        "SLURM_JOB_ID": "1234",
        "SLURM_CPUS_PER_TASK": "2",
        "SLURMD_NODENAME": "node",
    }
    job = commands.start("job", program=["bash"])
    if has_build:
        job.wait_to_say(r"Step: 1000\.")
        job.process.send_signal(signal.SIGUSR1)
    expected = (143, True) if has_build else (1, False)
    assert (job.finish(), "scontrol requeue 1234" in job.output) == expected, job.output
    assert bool(find_checkpoints(tmp_path / "results/job-1234/Ball")) == has_build
    wait_until(lambda: not commands.leftovers())
