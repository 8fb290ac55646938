"""What is sent, and when. Everything here is pure, so a simulator can use it too."""
