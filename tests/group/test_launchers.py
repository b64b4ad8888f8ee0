"""Rank, size and job come whole from the launcher that started the process."""

import os
import shutil
import subprocess
import sys

import pytest

from anyrdma.group import _launcher, open_group

pytestmark = pytest.mark.usefixtures("no_launcher")


def plain(rank, size):
    return f"RANK={rank} WORLD_SIZE={size}"


def torchrun(rank, size, job="none"):
    return f"{plain(rank, size)} TORCHELASTIC_RUN_ID={job}"


def mpirun(rank, size):
    return f"OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={size} PMIX_NAMESPACE=9"


def mpiexec(rank, size):
    return f"PMI_RANK={rank} PMI_SIZE={size}"


def sbatch(size):
    return f"SLURM_PROCID=0 SLURM_NTASKS={size} SLURM_JOB_ID=7"


def srun(rank, size):
    return f"SLURM_PROCID={rank} SLURM_NTASKS={size} SLURM_JOB_ID=7 SLURM_STEP_ID=3"


def parse(*settings):
    return dict(each.split("=") for each in " ".join(settings).split())


@pytest.fixture
def export(monkeypatch):
    def export(*settings):
        for name, value in parse(*settings).items():
            monkeypatch.setenv(name, value)

    return export


@pytest.mark.parametrize(
    "outer",
    [
        "",
        plain(0, 1),
        "RANK=0",
        "WORLD_SIZE=4",
        sbatch(1),
        sbatch(8),
        srun(0, 1),
        srun(1, 2),
        "SLURM_NTASKS=8",
        f"{plain(0, 1)} {sbatch(1)}",
    ],
)
@pytest.mark.parametrize("inner", [torchrun, mpirun, mpiexec])
@pytest.mark.parametrize("rank", [0, 3])
def test_the_innermost_launcher_is_heard(export, outer, inner, rank):
    export(outer, inner(rank, 4))
    assert _launcher.find_place(None, None)[:2] == (rank, 4)


@pytest.mark.parametrize(
    ("settings", "place"),
    [
        (["WORLD_SIZE=2", srun(1, 2)], (1, 2)),
        (["RANK=0", srun(1, 2)], (1, 2)),
        ([plain(0, 1), srun(0, 2)], (0, 2)),
        ([srun(1, 2), plain(1, 2)], (1, 2)),
        ([srun(1, 8), "SLURM_STEP_NUM_TASKS=2"], (1, 2)),
        ([srun(0, 1), plain(2, 3)], (2, 3)),
        ([sbatch(8), plain(2, 3)], (2, 3)),
        ([sbatch(8), mpirun(0, 1)], (0, 1)),
        ([srun(1, 2), torchrun(0, 1)], (0, 1)),
        ([mpirun(1, 2), torchrun(5, 8)], (5, 8)),
        ([srun(0, 1), mpiexec(0, 1), mpirun(1, 2)], (1, 2)),
    ],
    ids=str,
)
def test_what_is_certain_is_taken(export, settings, place):
    export(*settings)
    assert _launcher.find_place(None, None)[:2] == place


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("one", "other"),
    [
        (plain(0, 2), "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4"),
        (plain(0, 2), mpiexec(0, 1)),
        (plain(0, 2), "SLURM_PROCID=1 SLURM_NTASKS=2"),
        (plain(0, 1), "SLURM_PROCID=0 SLURM_NTASKS=2"),
        (mpiexec(1, 2), "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4"),
        (mpiexec(0, 1), "SLURM_PROCID=1 SLURM_NTASKS=2"),
        ("WORLD_SIZE=16", "SLURM_PROCID=1 SLURM_NTASKS=2"),
        ("WORLD_SIZE=2", "SLURM_PROCID=0 SLURM_NTASKS=1"),
        ("RANK=1", "SLURM_PROCID=0 SLURM_NTASKS=1"),
        ("PMI_ID=1", plain(0, 1)),
        ("RANK=1", "PMI_SIZE=2"),
    ],
)
async def test_what_is_in_doubt_is_named(export, one, other):
    export(one, other)
    with pytest.raises(ValueError, match="pass rank and size") as caught:
        async with open_group():
            pass
    assert (one in str(caught.value), other in str(caught.value)) == (True, True)
    async with open_group(0, 1, provider="soft") as group:
        assert group.size == 1


def test_a_rank_that_is_passed_goes_with_world_size(export):
    export("WORLD_SIZE=4", sbatch(1))
    assert _launcher.find_place(3, None)[:2] == (3, 4)


@pytest.mark.parametrize(
    ("settings", "job"),
    [
        ([srun(1, 2)], "SLURM_JOB_ID=7 SLURM_STEP_ID=3"),
        ([srun(1, 2), plain(1, 2)], "SLURM_JOB_ID=7 SLURM_STEP_ID=3"),
        ([srun(1, 2), mpiexec(1, 2), "PMI_JOBID=7.3"], "PMI_JOBID=7.3"),
        ([srun(1, 2), torchrun(1, 2)], "SLURM_JOB_ID=7"),
        ([srun(1, 2), torchrun(1, 2, "run")], "TORCHELASTIC_RUN_ID=run"),
        ([srun(1, 2), mpirun(1, 2), "TORCHELASTIC_RUN_ID=stale"], "PMIX_NAMESPACE=9"),
        ([mpirun(1, 2), "ANYRDMA_JOB_ID=ours"], "ANYRDMA_JOB_ID=ours"),
    ],
    ids=str,
)
def test_the_job_is_the_launchers_own(export, settings, job):
    export(*settings)
    assert _launcher.find_place(None, None).job == job


def test_ranks_that_are_passed_may_be_in_several_steps(export):
    export(srun(0, 1))
    assert _launcher.find_place(1, 2).job == "SLURM_JOB_ID=7"


@pytest.mark.parametrize(
    ("settings", "host"),
    [
        ([srun(1, 2), "SLURM_STEP_NODELIST=a,b[1-2] SLURM_JOB_NODELIST=z,a"], "a"),
        ([srun(1, 2), "SLURM_STEP_NODELIST=gpu[03-05,9]-ib,x"], "gpu03-ib"),
        ([srun(1, 2), "SLURM_JOB_NODELIST=r[1,2]n[7]"], "r1n7"),
        ([mpirun(1, 2), "SLURM_STEP_NODELIST=n2 SLURM_JOB_NODELIST=n[1-2]"], "n1"),
        ([mpirun(1, 2), "OMPI_COMM_WORLD_LOCAL_SIZE=1"], None),
    ],
    ids=str,
)
def test_the_first_host_is_found(export, settings, host):
    export(*settings)
    assert _launcher.find_place(None, None).host == host


PROGRAM = """
import os, anyio, numpy
from anyrdma.group import open_group

async def main():
    async with open_group(provider="soft", timeout=60) as group:
        await group.all_reduce(total := numpy.array(group.rank + 1))
        os.write(1, f"{group.rank} of {group.size}: {total}\\n".encode())

anyio.run(main)
"""
#: Both launchers listen on every address, and connect to this host's name. So they get a network
#: that has only loopback, and a name that needs no resolver.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--uts", "sh", "-c"),
    *('ip link set lo up && hostname localhost && exec "$@"', "sh"),
]
#: These options keep them from asking Slurm or ssh to start the ranks.
MPI = {
    "mpiexec.mpich": "-launcher fork -rmk user",
    "mpirun.openmpi": "--allow-run-as-root --oversubscribe --mca ras ^slurm --mca plm ^slurm",
}


def launch(program):
    for needed in program, "unshare", "ip", "hostname":
        if not shutil.which(needed):
            pytest.skip(f"needs the program {needed}")
    if subprocess.run([*ISOLATED, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs permission to make a network namespace")
    return [program, *MPI[program].split(), "-n", "2"]


def run(command, *settings):
    environment = os.environ | parse(*settings)
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=100, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return sorted(done.stdout.splitlines())


@pytest.mark.timeout(120)
@pytest.mark.parametrize("program", MPI)
def test_mpi_makes_one_group_in_a_pod_in_a_job_of_one_task(program):
    command = [*ISOLATED, *launch(program), sys.executable, "-c", PROGRAM]
    assert run(command, plain(0, 1), sbatch(1), "MASTER_PORT=29500") == ["0 of 2: 3", "1 of 2: 3"]


#: Of each job only one rank comes, and the two would make a whole group.
HALF_A_JOB = """
import os, sys
if sys.argv[1] == (os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]):
    import anyio
    from anyrdma.group import GroupError, open_group

    async def join():
        try:
            async with open_group(provider="soft", timeout=60):
                print("mixed")
        except GroupError as error:
            print(error)
        open(sys.argv[2], "w").close()

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(join)
            while not os.path.exists(sys.argv[2]):
                await anyio.sleep(0.05)
            tasks.cancel_scope.cancel()

    anyio.run(main)
"""


@pytest.mark.timeout(120)
@pytest.mark.parametrize("program", MPI)
def test_two_mpi_jobs_on_one_port_do_not_mix(program, tmp_path):
    both = ["sh", "-c", '"$@" 0 "$0/done" & "$@" 1 "$0/done" && wait $!', tmp_path]
    command = [*ISOLATED, *both, *launch(program), sys.executable, "-c", HALF_A_JOB]
    (line,) = run(command, "ANYRDMA_GROUP_PORT=29500")
    assert "the jobs differ" in line
