"""What-ifs: questions that the simulator answers, with no GPU."""
