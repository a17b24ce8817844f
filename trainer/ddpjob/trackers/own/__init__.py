"""Patches the trackers that a script calls itself, such as `wandb.init` or TensorBoard's `SummaryWriter`.

Left alone, each restart of the script would open a new run or a new log folder. With the patches, all attempts of a job
log to the same one.
"""
