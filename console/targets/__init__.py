"""Models served on hardware, and how to reach or launch them."""
