"""What the passes of the precisions share: converting to 16 bits, and quantising."""
