"""Small wrappers around the Linux kernel and the C library. Nothing here imports torch, so the agent can use them."""
