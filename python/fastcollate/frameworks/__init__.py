"""The batch, and how it reaches torch, TensorFlow, JAX and other processes."""

# Importing `workers` registers how a batch travels between processes.
from fastcollate.frameworks import workers as workers
from fastcollate.frameworks.handover import deliver as deliver
from fastcollate.frameworks.handover import name_of as name_of
from fastcollate.frameworks.handover import register_pytrees as register_pytrees
from fastcollate.frameworks.handover import wrapper as wrapper
