"""What all scripts need: printing, seeds, loader workers, signals, and sharing out work."""
