import sys

from tests.support.process import run
from tests.support.rig import PORTS_PER_BLOCK, free_port


def test_two_test_runs_on_one_machine_are_given_different_ports():
    count = PORTS_PER_BLOCK + 1
    own = {free_port() for _ in range(count)}
    program = f"from tests.support.rig import *; print(*(free_port() for _ in range({count})))"
    others = set(map(int, run("-c", program, program=sys.executable).stdout.split()))
    assert len(own | others) == 2 * count
