"""Process-level services: devices, memory, signals, the console and files."""
