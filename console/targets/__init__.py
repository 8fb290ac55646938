"""Models served on hardware: how to reach or launch them, their lasting servers, and the settings they have had."""
