"""NEON code, run under qemu."""

import numpy as np
import pytest

import ocannlc as oc
from tests.support import stages
from tests.support.machines import run_scheduled
from tests.support.programs import random_model


@pytest.mark.parametrize("seed", range(500, 510))
def test_neon_gives_the_hosts_bits_under_the_reproducible_order(seed):
    model, inputs = random_model(seed)
    units, settings = stages(model, cpu_target="aarch64", numerics_reorder=False, threads=4)
    got = run_scheduled(units[-1], settings, inputs)
    for name, values in oc.compile(model, profile="reproducible")(**inputs).items():
        np.testing.assert_array_equal(got[name], values)
