"""Real processes, on loopback. Each group is started once, and makes all the checks."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import global_checks
import net_checks
import pytest

HERE = Path(__file__).parent
NAMES = [check.__name__ for check in global_checks.CHECKS + net_checks.CHECKS]
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "DEMITASSE_TIMEOUT": "60", "OMP_NUM_THREADS": "1"}


def launch(folder, group, size, names):
    """Each rank's exit status, the checks that held there, and its errors."""
    logs = [folder / f"{group}-{rank}.log" for rank in range(size)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, HERE / "rank.py", folder, group, str(rank), str(size), *names]
            with log.open("w") as errors:
                ranks.append(
                    subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=errors, text=True)
                )
        held = [rank.communicate(timeout=240)[0].split() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return [rank.returncode for rank in ranks], held, "\n".join(log.read_text() for log in logs)


@pytest.fixture(scope="module", params=[2, 3], ids="{} ranks".format)
def group(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, *launch(folder, "first", request.param, NAMES)


@pytest.mark.parametrize("name", NAMES[:-1])
def test_on_every_rank(group, name):
    _, _, held, errors = group
    assert all(name in names for names in held), errors


def test_a_killed_rank_is_an_error_and_training_resumes(group):
    folder, statuses, held, errors = group
    assert statuses == [0] * (len(statuses) - 1) + [-signal.SIGKILL], errors
    assert all("killed_rank" in names for names in held[:-1])
    if len(statuses) > 2:
        _, held, errors = launch(folder, "second", 2, ["resumed"])
        assert held == [["resumed"]] * 2, errors


def torchrun(*arguments):
    # torchrun's store listens on every interface, so it gets a network that has only loopback.
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run(["env", *isolated, "true"], capture_output=True, check=False).returncode:
        pytest.skip("no network namespace can be made here")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return subprocess.run(
        [*isolated, *launcher, *arguments], env=ENVIRONMENT, capture_output=True, text=True, timeout=240
    )


def test_the_example_under_torchrun(tmp_path):
    done = torchrun(HERE.parents[1] / "examples" / "train_on_ranks.py", tmp_path / "checkpoint")
    assert done.returncode == 0, done.stderr
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 2
