"""Models served on hardware: how to reach or launch them, their persistent servers, and their past settings."""
