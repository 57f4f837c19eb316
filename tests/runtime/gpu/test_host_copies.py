"""Large arrays are copied on several threads."""

import numpy as np
import pytest

from ocannlc.runtime.gpu.host_copies import copy_in_parts


def test_a_part_that_fails_fails_the_copy_and_leaves_the_threads_working():
    source = np.arange(3 << 20, dtype=np.int32)
    to = np.zeros_like(source)
    to.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        list(copy_in_parts(to, source))
    to.flags.writeable = True
    assert list(copy_in_parts(to, source))[-1] == source.nbytes
    np.testing.assert_array_equal(to, source)
