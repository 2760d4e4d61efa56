"""What an op is: its definition, its flags, and whether its inputs have changed."""
