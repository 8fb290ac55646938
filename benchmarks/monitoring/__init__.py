"""What a server's own metrics say of the traffic that it serves."""
