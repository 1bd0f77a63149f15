"""Where models come from: watches and scans the models folder."""
