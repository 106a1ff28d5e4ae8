"""What every command needs, in training or not: speaking, seeds, loader workers, and sharing out work."""
