"""What the scheduler knows: plain records, which only the scheduler changes."""
