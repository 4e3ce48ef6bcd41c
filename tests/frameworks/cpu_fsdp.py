"""Lets Lightning's `FSDPStrategy` run on CPUs, which it otherwise refuses."""

from unittest import mock

from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel


class CpuFSDPStrategy(FSDPStrategy):
    """Differs only in naming the CPU as FSDP's device. Lightning refuses no subclass."""

    def _setup_model(self, model):
        build, device = FullyShardedDataParallel.__init__, self.root_device

        def on_own_device(wrapper, *arguments, **options):
            build(wrapper, *arguments, **options | {"device_id": device})

        with mock.patch.object(FullyShardedDataParallel, "__init__", on_own_device):
            return super()._setup_model(model)
