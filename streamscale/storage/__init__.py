"""Where bytes come from and go to: this machine, or an object store."""
