"""What runs beside a user's script, in its process, and watches it with no edit to its code.

`main` runs the script, and keeps a `link` to its agent. Once the script imports PyTorch, the `watcher` is
set up. `hooks` tell `steps` of the `loaders`' batches, and of each pass and update. `collectives` sees
every call to torch.distributed as one of the `operations`, and `waits` sees it end. The `backend` can run
those `over_comm`. The script's `phases` are kept as `marks`, which become `rows` once the device has passed
them. `samples`, `memory` and `weights` are read on the way, and `steering` slows or stops the script.
"""
