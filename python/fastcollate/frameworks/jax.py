"""JAX's view of an array. On the CPU, JAX adopts aligned memory of its own dtypes."""

import jax

wrap = jax.device_put
