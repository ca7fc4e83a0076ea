import numpy as np
import pytest
from sweep import cases, run

from caffe2.python import core, workspace
from demitasse import _native

# Quantised blobs cannot be fed, and stay on the CPU.
NAMES = [name for name in _native.operator_names(with_private=True) if _native.operator_examples(name)[1]]
NAMES = [name for name in NAMES if "Int8" not in name]
GPU = core.DeviceOption(workspace.GpuDeviceType, workspace.NumCudaDevices() - 1)


@pytest.mark.parametrize("name", NAMES)
def test_the_gpu_gives_what_the_cpu_does(name):
    lowered = False
    for operator, arrays, wanted in cases(name):
        found, is_lowered = run(operator, arrays, GPU)
        lowered |= is_lowered and operator.type == name
        for blob, values in wanted.items():
            if operator.type == "Dropout" or not isinstance(values, np.ndarray):
                continue
            assert (found[blob].dtype, found[blob].shape) == (values.dtype, values.shape), operator
            if values.dtype.kind == "f":
                tolerance = 2e-3 if values.dtype == np.float16 else 1e-4
                np.testing.assert_allclose(found[blob], values, rtol=tolerance, atol=tolerance, err_msg=str(operator))
            else:
                np.testing.assert_array_equal(found[blob], values, err_msg=str(operator))
    assert lowered or not _native.has_lowering(name)
