"""This process among the others: as `torchrun` started them, or as the program's `torch.distributed` has them."""

from demitasse._global.layout import all_device_placement
from demitasse._ranks import get_local_rank, get_rank, get_world_size

__all__ = ["all_device_placement", "get_local_rank", "get_rank", "get_world_size"]
