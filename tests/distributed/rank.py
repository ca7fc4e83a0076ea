"""One rank: `rank.py FOLDER GROUP RANK SIZE CHECK...` makes the checks in turn, and names each that holds."""

import sys

import global_checks
import net_checks
import torch.distributed

if __name__ == "__main__":
    folder, group, rank, size, *names = sys.argv[1:]
    torch.distributed.init_process_group("gloo", f"file://{folder}/{group}", rank=int(rank), world_size=int(size))
    for name in names:
        (vars(global_checks) | vars(net_checks))[name]()
        print(name, flush=True)
