"""A state that calls dcp.async_save and dcp.load by itself, with laststep's writer and reader."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import laststep.dcp

dist.init_process_group("gloo")
mesh, for_saves = init_device_mesh("cpu", [dist.get_world_size()]), dist.new_group()
state = {"total": distribute_tensor(torch.arange(5.0), mesh, [Shard(0)])}


class Calls:
    def save(self, checkpoint):
        writer = laststep.dcp.StorageWriter(checkpoint)
        print(f"in memory: {checkpoint.memory is not None}")
        return dcp.async_save(state, storage_writer=writer, process_group=for_saves)

    def load(self, checkpoint):
        dcp.load(state, storage_reader=laststep.dcp.StorageReader(checkpoint))


for step in laststep.join(Calls()).steps(30):
    state["total"] += step
    dist.barrier()
print(f"total: {state['total'].full_tensor().tolist()}")
dist.destroy_process_group()
