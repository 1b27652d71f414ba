"""The process group, small collectives, and the strategies for DDP and FSDP2."""
