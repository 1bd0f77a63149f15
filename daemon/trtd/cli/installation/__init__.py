"""What `trtd install` does: the files of `systemd/`, put in place for this copy of trtd."""
