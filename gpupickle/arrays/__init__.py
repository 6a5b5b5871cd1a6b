"""An array of any library: where its bytes are, its device, and how to make one."""
