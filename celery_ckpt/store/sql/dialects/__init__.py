"""What is particular to each SQL database."""
