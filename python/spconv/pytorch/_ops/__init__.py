"""The operations that layers call, and the back ends that run them."""
