"""Compilation, devices, interrupts and memory. Most of these need a process of their own."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import GRID, assert_same, clean, compilations, iv

import numpyro_bounds as nb
from numpyro_bounds.core import devices

PRELUDE = "import json, jax, numpy as np, numpyro_bounds as nb\nfrom helpers import *\n"
JOB = """
def job():
    guides = (nb.AutoSmooth, nb.AutoNeural)
    results = [iv(clean(3000), at=GRID, guide=guide, slack=0.1) for guide in guides]
    return [[r.lower.tolist(), r.ci_upper.tolist()] for r in results]
"""
SHARDED = """
from numpyro_bounds.core import devices
with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("any",))):
    found = job()
print(json.dumps([jax.device_count(), devices._summed.cache_info().currsize, found]))
"""


def start(code, *, before="", **environment):
    return subprocess.Popen(
        [sys.executable, "-c", before + PRELUDE + code],
        cwd=Path(__file__).parent,
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def last_line(process):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


def test_compilations_are_capped():
    jax.clear_caches()
    neural = {"guide": nb.AutoNeural, "basis": nb.PolynomialBasis(2)}
    with compilations() as compiled:
        iv(clean())
        assert not compiled
        for options in ({"solver": "lagrangian"}, neural):
            iv(clean(), at=GRID, slack=0.1, **options)
            assert 1 <= len(compiled) <= 6
            compiled.clear()
            iv(clean(1900, seed=1), at=[0.3, 0.5, 0.7, 0.9], slack=0.2, **options)
            assert not compiled


def assert_matches_one_device(process, count):
    namespace = {}
    exec(PRELUDE + JOB, namespace)
    seen, kernels, found = last_line(process)
    assert seen == count and kernels >= 2
    np.testing.assert_allclose(found, namespace["job"](), atol=2e-3)
    np.testing.assert_allclose(found[0], namespace["job"]()[0], atol=1e-8)


def test_a_mesh_of_host_devices():
    assert_matches_one_device(start(JOB + SHARDED, JAX_NUM_CPU_DEVICES="3"), 3)


def test_two_distributed_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    joining = (
        "import jax\njax.distributed.initialize({0!r}, 2, {1}, coordinator_bind_address={0!r})\n"
    )
    processes = [start(JOB + SHARDED, before=joining.format(address, rank)) for rank in (0, 1)]
    try:
        for process in processes:
            assert_matches_one_device(process, 2)
    finally:
        for process in processes:
            process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals")
def test_ctrl_c_stops_a_long_run_and_leaves_the_package_usable():
    process = start("""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
iv(clean(), guide=nb.AutoNeural)
print("running", flush=True)
try:
    iv(clean(), guide=nb.AutoNeural, num_steps=10**9, progress_bar=False)
except KeyboardInterrupt:
    status = iv(clean(), guide=nb.AutoNeural, at=[0.0]).status[0]
    print(json.dumps([jax.config.jax_enable_x64, status]))
""")
    assert process.stdout.readline() == "running\n"
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    assert last_line(process) == [False, "converged"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_oversized_requests_are_refused_under_a_memory_cap():
    process = start("""
import resource
data, messages = clean(100_000), []
iv(clean())
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
wide = {f"x{i}": data["x"] + np.roll(data["y"], i) for i in range(15)}
for columns, options in [
    ({name: np.broadcast_to(1.0, 10**10) for name in "xyz"}, {}),
    ({"z": (np.arange(100_000) % 15_000).astype(str)}, {}),
    (wide, {"treatment": list(wide), "basis": nb.PolynomialBasis(8)}),
    ({}, {"at": np.broadcast_to(0.0, 10**9)}),
]:
    try:
        iv(data | columns, **options)
    except ValueError as error:
        messages.append(str(error))
print(json.dumps(messages))
""")
    messages = last_line(process)
    assert len(messages) == 4 and all("over the limit" in message for message in messages)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_requests_within_the_limits_fit_in_little_memory():
    process = start("""
data = clean(200_000)
found = [iv(data, at=np.linspace(-3, 3, 10_000))]
found += [iv(data | {"w": (np.arange(200_000) % 450).astype(str)}, covariates="w")]
covered = [covers(b, b.at + 0.2 * b.at**2) for b in found]
peak = next(line for line in open("/proc/self/status") if "VmHWM" in line)
print(json.dumps([int(peak.split()[1]) / 1e6, *covered]))
""")
    gigabytes, *covered = last_line(process)
    assert gigabytes < 1.5 and min(covered) >= 0.9


def test_importing_leaves_the_slow_libraries_alone():
    process = start("import sys\nprint(json.dumps(list(sys.modules)))")
    assert not {"arviz", "matplotlib", "pandas", "xarray", "scipy.optimize", "sklearn"} & set(
        last_line(process)
    )


@pytest.mark.parametrize("name", ["skewed", "five-levels"])
def test_the_kernels_that_an_accelerator_runs_match_numpy(name, monkeypatch):
    data = nb.datasets.simulate(name, 700).data
    expected, before = iv(data), devices._summed.cache_info()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(devices, "ACCELERATOR_CELLS", 0)
    assert_same(iv(data), expected, 1e-5)
    assert devices._summed.cache_info().hits > before.hits
