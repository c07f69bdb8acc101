"""`make test-slurm`: `deploy/slurm.sbatch` on a real one-node Slurm, in a network namespace.

It needs root, and Debian's packages slurmctld, slurmd and munge.
"""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.processes import CORRAL, ENDLESS, ROOT, make_build, wait_until
from trainer_service.runs.metadata import find_checkpoints

# The node's name is in no DNS, and its address is not loopback's, so TLS and proxies apply.
NODE = "node1"
ADDRESS = "10.9.1.1"
CONFIGURATION = f"""
ClusterName=test
SlurmctldHost={os.uname().nodename.partition(".")[0]}({ADDRESS})
SlurmUser=root
AuthInfo=socket=FOLDER/munge.socket
StateSaveLocation=FOLDER/state
SlurmdSpoolDir=FOLDER/spool
SlurmctldPidFile=FOLDER/slurmctld.pid
SlurmdPidFile=FOLDER/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName={NODE} NodeAddr={ADDRESS} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, commands):
        self.commands = commands
        folder = commands.folder
        links = f"ip link set lo up && ip address add {ADDRESS}/32 dev lo"
        holder = commands.start(
            program=["unshare", "-n", "sh", "-c", f"{links} && echo up; sleep 1d"]
        )
        holder.wait_to_say("up")
        self._prefix = ["nsenter", "-t", str(holder.process.pid), "-n"]
        (folder / "slurm.conf").write_text(CONFIGURATION.replace("FOLDER", str(folder)))
        (folder / "munge.key").write_bytes(os.urandom(64))
        commands.environ |= {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "https_proxy": "http://127.0.0.1:9",  # Nothing listens there.
        }
        files = (
            f"--{name}={folder}/munge.{name.split('-')[0]}"
            for name in ("key-file", "socket", "pid-file", "seed-file")
        )
        self._start("munged", "--foreground", "--force", *files)
        wait_until((folder / "munge.socket").exists)
        self._start("slurmctld", "-D")
        self._start("slurmd", "-D", "-N", NODE)
        wait_until(lambda: "idle" in self.run("sinfo"))

    def run(self, *words):
        return self.commands.run(*words, program=[], prefix=self._prefix)[1]

    def submit(self):
        """Submit the script as shipped, but for the size of this node."""
        script = (ROOT / "deploy/slurm.sbatch").read_text().replace("envs 8", "envs 1")
        script = script.replace("cuda", "cpu").replace("#SBATCH --gpus-per-node=1\n", "")
        (self.commands.folder / "job").write_text(script)
        return self.run("sbatch", "--parsable", "--nodes=1", "--cpus-per-task=2", "job").strip()

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self.run("scontrol", "show", "job", job))[1]

    def output(self, job):
        path = self.commands.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def _start(self, *words):
        self.commands.start(*words, program=[], prefix=self._prefix)


@pytest.fixture
def slurm(commands, tmp_path):
    (tmp_path / "config.yaml").write_text(ENDLESS)
    return Slurm(commands)


def test_a_job_saves_before_its_time_limit_resumes_and_saves_when_cancelled(slurm, tmp_path):
    make_build(tmp_path / "build", [*CORRAL, "play", "ball"])
    job = slurm.submit()
    wait_until(lambda: re.search(r"Step: 1000\.|The job ends", slurm.output(job)))
    assert "The job ends" not in slurm.output(job)
    assert "CPUs=2" in slurm.run("scontrol", "show", "step", f"{job}.0")

    slurm.run("scancel", "--batch", "--signal=USR1", job)  # as Slurm does near the time limit
    wait_until(lambda: slurm.field(job, "JobState") == "PENDING")
    assert "Left the run" in slurm.output(job), "the worker got SIGTERM, and not SIGKILL"
    (first,) = find_checkpoints(folder := tmp_path / f"results/job-{job}/Ball")

    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_until(lambda: "Step: " in slurm.output(job).partition("Resuming Ball")[2])
    slurm.run("scancel", job)
    wait_until(lambda: slurm.field(job, "JobState") == "CANCELLED")
    assert find_checkpoints(folder)[-1] != first
    wait_until(lambda: not slurm.commands.find("corral"))


@pytest.mark.parametrize(("has_build", "state"), [(False, "FAILED"), (True, "COMPLETED")])
def test_a_job_ends_when_its_workers_fail_or_its_run_is_done(slurm, tmp_path, has_build, state):
    (tmp_path / "config.yaml").write_text(ENDLESS.replace("1e9", "3000"))
    if has_build:
        make_build(tmp_path / "build", [*CORRAL, "play", "ball"])
    job = slurm.submit()
    wait_until(lambda: slurm.field(job, "JobState") in ("FAILED", "COMPLETED"))
    assert (slurm.field(job, "JobState"), slurm.field(job, "Restarts")) == (state, "0")
    assert ("no worker is connected" in slurm.output(job)) != has_build
