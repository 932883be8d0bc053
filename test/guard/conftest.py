import itertools

import pytest
import torch

from .rig import Rig


@pytest.fixture
def rig(tmp_path):
    """Makes rigs, each in an exp dir of its own unless it is given one."""
    numbers = itertools.count()
    return lambda exp_dir=None, **options: Rig(
        exp_dir or tmp_path / f"my exp {next(numbers)}", **options
    )


@pytest.fixture
def run(rig):
    return rig()


@pytest.fixture
def fp16():
    """Makes the options for real fp16 on the CPU."""
    if not hasattr(torch.amp, "GradScaler"):
        pytest.skip("this torch has no GradScaler for the CPU")
    return lambda scale=1.0, **more: {
        "scaler": torch.amp.GradScaler("cpu", init_scale=scale, **more),
        "amp_dtype": torch.float16,
    }
