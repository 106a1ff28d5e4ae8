"""What every script shares: flags, launching, printing, opening models and writing outputs."""
