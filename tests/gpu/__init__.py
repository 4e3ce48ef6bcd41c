"""Checks the CUDA and NCCL paths on real GPUs. `make test-gpu` runs the `check_*.py` files here.

A check takes the fixture `device`, which is `"cuda"`, or `"cpu"` with `LASTSTEP_TEST_DEVICE=cpu`.
`make test-all` runs the checks that way, with gloo, so that they cannot rot on machines without
GPUs. A check says what it needs beyond one GPU with the marker `needs`:

    @pytest.mark.needs(gpus=2)         two GPUs, or two gloo ranks on CPUs
    @pytest.mark.needs(cuda=True)      has no meaning on CPUs
    @pytest.mark.needs(jax=True)       JAX's CUDA plugin, or JAX on CPUs
    @pytest.mark.needs(package="x")    only if that package is installed

A check whose needs are not met is left out, and the report says why.
"""
