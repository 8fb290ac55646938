"""What all background work shares: claims, leases, events and the live socket."""
