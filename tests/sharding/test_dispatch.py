"""Devices run at once, and one that fails stops the rest."""

import threading
import time

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.ops.rows.sums import sum_partials
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.dispatch import run_on_devices

PATIENCE = 30


def fail(error):
    def job():
        raise error

    return job


def test_devices_overlap_in_every_call_of_a_loop():
    everyone = threading.Barrier(8)

    def job():
        everyone.wait(PATIENCE)
        return current().device, current().chip.name

    threads = threading.active_count()
    with nk.using(mode="sdk-simulator", target="trn3"):
        for _ in range(5):
            seen = run_on_devices([(device, job) for device in range(8)])
            assert seen == [(device, "trn3") for device in range(8)]
    assert threading.active_count() == threads


def test_a_device_keeps_its_order_and_results_keep_theirs():
    log = []
    jobs = [(index % 2, lambda index=index: log.append(index) or index) for index in range(10)]
    assert run_on_devices(jobs) == list(range(10))
    assert [index for index in log if index % 2] == [1, 3, 5, 7, 9]


def test_a_failure_names_its_device_and_keeps_its_cause():
    cause = OSError("the core is gone")
    with pytest.raises(nk.ShardError, match="device 3 failed: OSError: the core is gone") as caught:
        run_on_devices([(0, int), (3, fail(cause))])
    assert caught.value.__cause__ is cause


@pytest.mark.parametrize("kind", [ValueError, TypeError, nk.KernelError])
def test_documented_errors_keep_their_type(kind):
    with pytest.raises(kind, match="device 1: no good"):
        run_on_devices([(0, int), (1, fail(kind("no good")))])


@pytest.mark.needs_cores(2)
def test_a_failure_stops_a_device_that_is_still_launching():
    started, finished = threading.Event(), []

    def launch_on_and_on():
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            sum_partials([np.ones((1, 1), np.float32)])
            started.set()
        finished.append(True)

    def fail_later():
        started.wait(PATIENCE)
        raise OSError

    threads = threading.active_count()
    with pytest.raises(nk.ShardError, match="device 1"):
        run_on_devices([(0, launch_on_and_on), (0, lambda: finished.append(True)), (1, fail_later)])
    assert not finished
    assert threading.active_count() == threads


def test_a_stuck_device_does_not_hang_the_failure():
    both, released = threading.Barrier(2), threading.Event()
    ended = []

    def stick():
        both.wait(PATIENCE)
        ended.append(released.wait(PATIENCE))

    def fail_later():
        both.wait(PATIENCE)
        raise OSError

    with pytest.raises(nk.ShardError, match="device 1"):
        run_on_devices([(0, stick), (1, fail_later)], grace_seconds=0.05)
    assert not ended
    released.set()
    for thread in threading.enumerate():
        if thread.name.startswith("nki-kernels device"):
            thread.join(PATIENCE)
